//! Length-prefixed frames in a byte stream: a little-endian `u64`, and then that many bytes.

use std::io::{self, Read, Write};

pub fn write_frame(stream: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&(frame.len() as u64).to_le_bytes())?;
    stream.write_all(frame)
}

/// A frame that claims more than `max_bytes`, or more than can be allocated, is an error.
pub fn read_frame(stream: &mut impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > max_bytes {
        return Err(io::ErrorKind::InvalidData.into());
    }

    let mut frame = Vec::new();
    frame.try_reserve_exact(length as usize)?;
    stream.take(length).read_to_end(&mut frame)?;
    if frame.len() as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(frame)
}
