//! The transport over TCP, with one connection for each pair of processes and one frame for each message.

use std::io::{self, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::endpoint::HostTransport;
use super::framing::{read_frame, write_frame};
use super::mailbox::Mailbox;
use super::message::Message;
use crate::error::Result;
use crate::sync::lock;

pub struct TcpTransport {
    /// The connection to each rank. This rank's own entry is `None`.
    streams: Vec<Option<Mutex<TcpStream>>>,
}

impl TcpTransport {
    /// Starts a thread that reads each stream, so that two ranks that write to each other never block for long.
    pub fn new(streams: Vec<Option<TcpStream>>, mailbox: &Arc<Mailbox>, timeout: Duration) -> io::Result<Self> {
        for (rank, stream) in streams.iter().enumerate() {
            let Some(stream) = stream else { continue };
            stream.set_nodelay(true)?;
            stream.set_read_timeout(None)?;
            stream.set_write_timeout(Some(timeout))?;

            let reader = BufReader::new(stream.try_clone()?);
            let mailbox = Arc::clone(mailbox);
            let receive = move || receive_until_closed(reader, rank, &mailbox);
            thread::Builder::new().name(format!("from-rank-{rank}")).spawn(receive)?;
        }
        Ok(Self { streams: streams.into_iter().map(|stream| stream.map(Mutex::new)).collect() })
    }
}

fn receive_until_closed(mut reader: BufReader<TcpStream>, source: usize, mailbox: &Mailbox) {
    let cause = loop {
        match read_frame(&mut reader, u64::MAX) {
            Ok(frame) => mailbox.deliver_encoded(source, frame),
            Err(cause) => break cause.kind(),
        }
    };
    // This has no effect if the rank sent its exit message before it closed the connection.
    mailbox.record_exit(source, &format!("its connection broke ({cause}), as when it is killed"));
}

impl HostTransport for TcpTransport {
    fn send(&self, destinations: &[usize], message: Message) -> Result<()> {
        let frame = message.encode()?;
        for stream in destinations.iter().flat_map(|&rank| &self.streams[rank]) {
            let mut stream = lock(stream);
            if write_frame(&mut *stream, &frame).is_err() {
                // The stream's reader then reports the rank, after any exit message that has arrived from it.
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
        Ok(())
    }

    fn close(&self, _is_clean: bool) {
        for stream in self.streams.iter().flatten() {
            let _ = lock(stream).shutdown(Shutdown::Both);
        }
    }
}
