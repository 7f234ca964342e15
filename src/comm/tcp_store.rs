//! A client of PyTorch's `TCPStore`, the key-value store that torchrun serves on `MASTER_PORT`.
//!
//! A query is one byte for its type, and then its arguments. Keys and values are length-prefixed as our frames are. The
//! numbers are those of `TCPStoreBackend.hpp`.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use super::framing::{read_frame, write_frame};

const QUERY_VALIDATE: u8 = 0;
const QUERY_SET: u8 = 1;
const QUERY_GET: u8 = 3;
const QUERY_WAIT: u8 = 6;
/// A client must send this first, or the store drops its connection.
const VALIDATION_MAGIC: u32 = 0x3c85_f7ce;

pub struct TcpStore {
    stream: TcpStream,
}

impl TcpStore {
    pub fn open(stream: TcpStream) -> io::Result<Self> {
        let mut store = Self { stream };
        store.send_query(QUERY_VALIDATE, &VALIDATION_MAGIC.to_le_bytes(), &[])?;
        Ok(store)
    }

    pub fn set_port(mut self, key: &str, port: u16) -> io::Result<()> {
        self.send_query(QUERY_SET, &[], &[key.as_bytes(), &port.to_le_bytes()])?;
        // The store does not answer a set, so reading the key back is the only confirmation.
        self.get_port(key)?;
        Ok(())
    }

    /// Waits until `key` has been set.
    pub fn get_port(mut self, key: &str) -> io::Result<u16> {
        let key_count = 1u64;
        self.send_query(QUERY_WAIT, &key_count.to_le_bytes(), &[key.as_bytes()])?;
        let mut wait_response = [0];
        self.stream.read_exact(&mut wait_response)?;

        self.send_query(QUERY_GET, &[], &[key.as_bytes()])?;
        let value = read_frame(&mut self.stream, size_of::<u16>() as u64)?;
        let value = value.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(u16::from_le_bytes(value))
    }

    /// `fixed_argument` goes as it is, and then each of `strings` with its length.
    fn send_query(&mut self, query_type: u8, fixed_argument: &[u8], strings: &[&[u8]]) -> io::Result<()> {
        let mut query = vec![query_type];
        query.extend_from_slice(fixed_argument);
        for string in strings {
            write_frame(&mut query, string)?;
        }
        self.stream.write_all(&query)
    }
}
