//! How processes find each other over TCP. All greet rank 0, which tells each where the others listen.
//!
//! Every port is chosen by the system as it is bound, except rank 0's if no store can pass its number on.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Launcher;
use super::tcp::{read_frame, write_frame};

const RETRY: Duration = Duration::from_millis(20);
/// A stranger on the port holds up the start for no longer than this.
const GREETING_TIME: Duration = Duration::from_secs(2);
const MAX_GREETING_BYTES: u64 = 1 << 20;

/// Where rank 0 is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meeting {
    pub host: String,
    pub port: u16,
    /// Whether torchrun's own key-value store holds that port.
    pub has_store: bool,
    /// Tells this job from others.
    pub job: String,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    job: String,
    rank: usize,
    port: u16,
}

struct Rendezvous<'a> {
    launcher: &'a Launcher,
    meeting: &'a Meeting,
    job: String,
    limit: Duration,
    start: Instant,
}

/// A stream to each other rank, within `limit`.
pub fn connect(launcher: &Launcher, meeting: &Meeting, limit: Duration) -> io::Result<Vec<Option<TcpStream>>> {
    let job = format!("ottava {} {} {}", env!("CARGO_PKG_VERSION"), launcher.size(), meeting.job);
    let rendezvous = Rendezvous { launcher, meeting, job, limit, start: Instant::now() };
    if launcher.rank() == 0 { rendezvous.lead() } else { rendezvous.follow() }
}

fn anywhere(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl Rendezvous<'_> {
    fn left(&self) -> Duration {
        self.limit.saturating_sub(self.start.elapsed()).max(RETRY)
    }

    fn retry<T>(&self, what: impl Fn() -> String, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(_) if self.start.elapsed() < self.limit => std::thread::sleep(RETRY),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    return Err(io::Error::other(format!("{} within {:?}", what(), self.limit)));
                }
                other => {
                    return other
                        .map_err(|cause| io::Error::other(format!("{} within {:?}: {cause}", what(), self.limit)));
                }
            }
        }
    }

    /// Names resolve in an order that differs between machines, so all prefer IPv4.
    fn leader(&self) -> io::Result<SocketAddr> {
        let Meeting { host, port, .. } = self.meeting;
        let all = (host.trim_matches(['[', ']']), *port).to_socket_addrs();
        let found = all.and_then(|all| all.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into()));
        found.map_err(|cause| io::Error::other(format!("cannot find the host {host:?}: {cause}")))
    }

    /// A job on one machine listens only there. Otherwise even a loopback address may stand for a name that others reach.
    fn listen(&self, leader: IpAddr, port: u16) -> io::Result<TcpListener> {
        let is_local = leader.is_loopback() && self.launcher.local_size() == self.launcher.size();
        let listener =
            TcpListener::bind((if is_local { leader } else { anywhere(leader) }, port)).map_err(|cause| {
                io::Error::other(format!("cannot listen on port {port}: {cause}; set MASTER_PORT to a free one"))
            })?;
        listener.set_nonblocking(true).map(|()| listener)
    }

    fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::connect_timeout(&address, self.left())?;
        // Dialling a local port that is still free can, rarely, connect it to itself.
        if stream.local_addr()? == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_read_timeout(Some(self.left())).map(|()| stream)
    }

    fn greet(&self, address: SocketAddr, port: u16) -> io::Result<TcpStream> {
        let mut stream = self.dial(address)?;
        let greeting = Greeting { job: self.job.clone(), rank: self.launcher.rank(), port };
        write_frame(&mut stream, &serde_json::to_vec(&greeting)?).map(|()| stream)
    }

    /// Fills in every higher rank's stream, and returns where each listens.
    fn admit(&self, listener: &TcpListener, streams: &mut [Option<TcpStream>]) -> io::Result<Vec<Option<SocketAddr>>> {
        let own = self.launcher.rank();
        let mut addresses = vec![None; streams.len()];
        while let Some(absent) = (own + 1..streams.len()).find(|&rank| streams[rank].is_none()) {
            let next = || {
                let (mut stream, from) = listener.accept()?;
                stream.set_nonblocking(false)?;
                stream.set_read_timeout(Some(GREETING_TIME))?;
                let greeting: Greeting = serde_json::from_slice(&read_frame(&mut stream, MAX_GREETING_BYTES)?)?;
                let is_ours = greeting.job == self.job && (own + 1..addresses.len()).contains(&greeting.rank);
                if is_ours { Ok((stream, from, greeting)) } else { Err(io::Error::other("another job's rank came")) }
            };
            let (stream, from, Greeting { rank, port, .. }) =
                self.retry(|| format!("rank {absent} did not start"), next)?;
            if streams[rank].replace(stream).is_some() {
                return Err(io::Error::other(format!("two processes are rank {rank}")));
            }
            addresses[rank] = Some(SocketAddr::new(from.ip(), port));
        }
        Ok(addresses)
    }

    fn no_streams(&self) -> Vec<Option<TcpStream>> {
        (0..self.launcher.size()).map(|_| None).collect()
    }

    fn lead(&self) -> io::Result<Vec<Option<TcpStream>>> {
        let leader = self.leader()?;
        let mut streams = self.no_streams();
        let listener = self.listen(leader.ip(), if self.meeting.has_store { 0 } else { leader.port() })?;
        if self.meeting.has_store {
            let port = listener.local_addr()?.port();
            self.retry(
                || format!("torchrun did not answer at {leader}"),
                || Store::open(self.dial(leader)?)?.set(&self.job, port),
            )?;
        }
        let table = serde_json::to_vec(&self.admit(&listener, &mut streams)?)?;
        streams.iter_mut().flatten().try_for_each(|stream| write_frame(stream, &table))?;
        Ok(streams)
    }

    fn follow(&self) -> io::Result<Vec<Option<TcpStream>>> {
        let leader = self.leader()?;
        let mut streams = self.no_streams();
        let listener = self.listen(leader.ip(), 0)?;
        let own_port = listener.local_addr()?.port();
        let meet = || {
            let port =
                if self.meeting.has_store { Store::open(self.dial(leader)?)?.get(&self.job)? } else { leader.port() };
            let mut stream = self.greet(SocketAddr::new(leader.ip(), port), own_port)?;
            let table: Vec<Option<SocketAddr>> = serde_json::from_slice(&read_frame(&mut stream, MAX_GREETING_BYTES)?)?;
            Ok((stream, table))
        };
        let (stream, table) = self.retry(|| format!("the ranks did not all meet at {leader}"), meet)?;
        streams[0] = Some(stream);
        for (rank, stream) in streams.iter_mut().enumerate().take(self.launcher.rank()).skip(1) {
            let mut address = table.get(rank).copied().flatten().ok_or(io::ErrorKind::InvalidData)?;
            if address.ip().is_loopback() {
                // That rank shares the leader's machine.
                address.set_ip(leader.ip());
            }
            *stream = Some(
                self.retry(|| format!("rank {rank} did not answer at {address}"), || self.greet(address, own_port))?,
            );
        }
        self.admit(&listener, &mut streams).map(|_| streams)
    }
}

/// A client of PyTorch's `TCPStore`, whose strings are our frames. The numbers are those of `TCPStoreBackend.hpp`.
struct Store(TcpStream);

impl Store {
    const VALIDATE: u8 = 0;
    const SET: u8 = 1;
    const GET: u8 = 3;
    const WAIT: u8 = 6;
    const MAGIC: u32 = 0x3c85_f7ce;

    fn open(mut stream: TcpStream) -> io::Result<Self> {
        stream.write_all(&[&[Self::VALIDATE][..], &Self::MAGIC.to_le_bytes()].concat()).map(|()| Self(stream))
    }

    fn ask(&mut self, query: &[u8], strings: &[&[u8]]) -> io::Result<()> {
        let mut bytes = query.to_vec();
        strings.iter().try_for_each(|string| write_frame(&mut bytes, string))?;
        self.0.write_all(&bytes)
    }

    fn set(mut self, key: &str, port: u16) -> io::Result<()> {
        self.ask(&[Self::SET], &[key.as_bytes(), &port.to_le_bytes()])?;
        self.get(key).map(drop)
    }

    fn get(mut self, key: &str) -> io::Result<u16> {
        self.ask(&[&[Self::WAIT][..], &1u64.to_le_bytes()].concat(), &[key.as_bytes()])?;
        self.0.read_exact(&mut [0])?;
        self.ask(&[Self::GET], &[key.as_bytes()])?;
        read_frame(&mut self.0, 2)?.try_into().map(u16::from_le_bytes).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}
