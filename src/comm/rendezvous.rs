//! How processes find each other over TCP.
//!
//! Every rank connects to rank 0, the master, and tells it which port it listens on. The master answers with the
//! addresses of all. Each rank then connects to the ranks below it, and accepts those above it.
//!
//! The system chooses every port as it is bound, except the master's if there is no store to pass its number on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Launcher;
use super::framing::{read_frame, write_frame};
use super::tcp_store::TcpStore;

const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// An unrelated client that connects to the port holds up the start for no longer than this.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit for a handshake, and for the master's table of addresses.
const MAX_HANDSHAKE_BYTES: u64 = 1 << 20;
/// Binding to it lets the system choose a free port.
const ANY_PORT: u16 = 0;

/// Where to find rank 0: `MASTER_ADDR` and `MASTER_PORT`, or what stands in for them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RendezvousConfig {
    pub host: String,
    pub port: u16,
    /// Whether torchrun's `TCPStore` occupies that port. Rank 0 then listens on another, and puts it in the store.
    pub has_store: bool,
    /// Tells this job from others that use the same host.
    pub job_id: String,
}

/// The first frame on every connection, from the rank that opened it.
#[derive(Serialize, Deserialize)]
struct Handshake {
    /// [`Rendezvous::job_key`].
    job: String,
    rank: usize,
    /// The port that the sender listens on.
    port: u16,
}

/// The connection to each rank. This rank's own entry stays `None`.
type Streams = Vec<Option<TcpStream>>;
/// Where each rank listens, if that is known.
type AddressTable = Vec<Option<SocketAddr>>;

struct Rendezvous<'a> {
    launcher: &'a Launcher,
    config: &'a RendezvousConfig,
    /// Processes connect only if their version, world size and job id are the same.
    job_key: String,
    timeout: Duration,
    start: Instant,
}

/// Connects this process to every other rank within `timeout`.
pub fn connect(launcher: &Launcher, config: &RendezvousConfig, timeout: Duration) -> io::Result<Streams> {
    let job_key = format!("ottava {} {} {}", env!("CARGO_PKG_VERSION"), launcher.size(), config.job_id);
    let rendezvous = Rendezvous { launcher, config, job_key, timeout, start: Instant::now() };
    if launcher.rank() == 0 { rendezvous.run_as_master() } else { rendezvous.run_as_worker() }
}

impl Rendezvous<'_> {
    fn run_as_master(&self) -> io::Result<Streams> {
        let master = self.resolve_master()?;
        let listener = self.listen(master.ip(), if self.config.has_store { ANY_PORT } else { master.port() })?;
        if self.config.has_store {
            let port = listener.local_addr()?.port();
            let publish_port = || TcpStore::open(self.open_stream(master)?)?.set_port(&self.job_key, port);
            self.retry(&format!("torchrun did not answer at {master}"), publish_port)?;
        }

        let mut streams = self.empty_streams();
        let addresses = serde_json::to_vec(&self.accept_higher_ranks(&listener, &mut streams)?)?;
        for stream in streams.iter_mut().flatten() {
            write_frame(stream, &addresses)?;
        }
        Ok(streams)
    }

    fn run_as_worker(&self) -> io::Result<Streams> {
        let master = self.resolve_master()?;
        let listener = self.listen(master.ip(), ANY_PORT)?;
        let listen_port = listener.local_addr()?.port();

        let register = || self.register_with_master(master, listen_port);
        let (master_stream, addresses) = self.retry(&format!("the ranks did not all meet at {master}"), register)?;
        let mut streams = self.empty_streams();
        streams[0] = Some(master_stream);

        for (rank, stream) in streams.iter_mut().enumerate().take(self.launcher.rank()).skip(1) {
            let mut address = addresses.get(rank).copied().flatten().ok_or(io::ErrorKind::InvalidData)?;
            if address.ip().is_loopback() {
                // That rank is on the master's machine, which need not be this one.
                address.set_ip(master.ip());
            }
            let connect = || self.connect_to_rank(address, listen_port);
            *stream = Some(self.retry(&format!("rank {rank} did not answer at {address}"), connect)?);
        }

        self.accept_higher_ranks(&listener, &mut streams)?;
        Ok(streams)
    }

    /// Connects to rank 0, and waits until it has heard from all ranks and sends their addresses.
    fn register_with_master(&self, master: SocketAddr, listen_port: u16) -> io::Result<(TcpStream, AddressTable)> {
        let port = if self.config.has_store {
            TcpStore::open(self.open_stream(master)?)?.get_port(&self.job_key)?
        } else {
            master.port()
        };
        let mut stream = self.connect_to_rank(SocketAddr::new(master.ip(), port), listen_port)?;
        let addresses = serde_json::from_slice(&read_frame(&mut stream, MAX_HANDSHAKE_BYTES)?)?;
        Ok((stream, addresses))
    }

    fn connect_to_rank(&self, address: SocketAddr, listen_port: u16) -> io::Result<TcpStream> {
        let mut stream = self.open_stream(address)?;
        let handshake = Handshake { job: self.job_key.clone(), rank: self.launcher.rank(), port: listen_port };
        write_frame(&mut stream, &serde_json::to_vec(&handshake)?)?;
        Ok(stream)
    }

    /// Fills in the stream of every rank above this one, and returns where each of those listens.
    fn accept_higher_ranks(&self, listener: &TcpListener, streams: &mut Streams) -> io::Result<AddressTable> {
        let higher_ranks = self.launcher.rank() + 1..streams.len();
        let accept = || {
            let (mut stream, peer) = listener.accept()?;
            stream.set_nonblocking(false)?;
            stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
            let handshake: Handshake = serde_json::from_slice(&read_frame(&mut stream, MAX_HANDSHAKE_BYTES)?)?;
            if handshake.job != self.job_key || !higher_ranks.contains(&handshake.rank) {
                return Err(io::Error::other("another job's rank came"));
            }
            Ok((stream, peer, handshake))
        };

        let mut addresses = vec![None; streams.len()];
        while let Some(missing_rank) = higher_ranks.clone().find(|&rank| streams[rank].is_none()) {
            let (stream, peer, handshake) = self.retry(&format!("rank {missing_rank} did not start"), accept)?;
            let rank = handshake.rank;
            if streams[rank].is_some() {
                return Err(io::Error::other(format!("two processes are rank {rank}")));
            }
            streams[rank] = Some(stream);
            addresses[rank] = Some(SocketAddr::new(peer.ip(), handshake.port));
        }
        Ok(addresses)
    }

    /// A name's addresses come in an order that differs between machines, so all ranks prefer IPv4.
    fn resolve_master(&self) -> io::Result<SocketAddr> {
        let RendezvousConfig { host, port, .. } = self.config;
        let not_found = |cause: io::Error| io::Error::other(format!("cannot find the host {host:?}: {cause}"));
        let addresses = (host.trim_matches(['[', ']']), *port).to_socket_addrs().map_err(not_found)?;
        addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| not_found(io::ErrorKind::NotFound.into()))
    }

    /// A job on one machine listens only on the loopback address. Any other listens on all interfaces, since a name
    /// that resolves to a loopback address here may be one that the other machines reach.
    fn listen(&self, master_ip: IpAddr, port: u16) -> io::Result<TcpListener> {
        let is_single_node = master_ip.is_loopback() && self.launcher.local_size() == self.launcher.size();
        let ip = if is_single_node {
            master_ip
        } else if master_ip.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let listener = TcpListener::bind((ip, port)).map_err(|cause| {
            io::Error::other(format!("cannot listen on port {port}: {cause}; set MASTER_PORT to a free one"))
        })?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    fn open_stream(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::connect_timeout(&address, self.remaining_time())?;
        // Connecting to a local port that is still free can, rarely, connect the socket to itself.
        if stream.local_addr()? == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_read_timeout(Some(self.remaining_time()))?;
        Ok(stream)
    }

    /// Repeats `attempt` until it succeeds. After the timeout it gives an error that starts with `failure`.
    fn retry<T>(&self, failure: &str, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let timeout = self.timeout;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(_) if self.start.elapsed() < timeout => std::thread::sleep(RETRY_INTERVAL),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    return Err(io::Error::other(format!("{failure} within {timeout:?}")));
                }
                Err(cause) => return Err(io::Error::other(format!("{failure} within {timeout:?}: {cause}"))),
            }
        }
    }

    /// Never zero, which sockets refuse as a timeout.
    fn remaining_time(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed()).max(RETRY_INTERVAL)
    }

    fn empty_streams(&self) -> Streams {
        (0..self.launcher.size()).map(|_| None).collect()
    }
}
