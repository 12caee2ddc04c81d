//! Cuts the end off each packet from a broker that is too large.
//!
//! The MQTT client would end the connection over such a message, and the broker would send it again on the next. Cut, it
//! is still too large for an input, so it is refused and acknowledged like any other bad message.

use std::io::{self, ErrorKind};

use futures_util::stream;
use hyper::body::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

struct Packets<R> {
    from: BufReader<R>,
    max_bytes: u64,
    /// What is left of the current packet: first the part to pass on, and then the part to drop.
    to_pass: u64,
    to_drop: u64,
}

/// The bytes of `from`, with at most `max_bytes` in each packet after its fixed header.
pub fn truncated(from: impl AsyncRead + Unpin, max_bytes: usize) -> impl AsyncRead + Unpin {
    let packets = Packets {
        from: BufReader::new(from),
        max_bytes: max_bytes as u64,
        to_pass: 0,
        to_drop: 0,
    };
    StreamReader::new(Box::pin(stream::try_unfold(
        packets,
        async |mut packets| io::Result::Ok(packets.next_part().await?.map(|part| (part, packets))),
    )))
}

impl<R: AsyncRead + Unpin> Packets<R> {
    /// `None` at the end of the connection.
    async fn next_part(&mut self) -> io::Result<Option<Bytes>> {
        if self.to_pass == 0 {
            let mut rest = (&mut self.from).take(std::mem::take(&mut self.to_drop));
            tokio::io::copy_buf(&mut rest, &mut tokio::io::sink()).await?;
        }
        let available = self.from.fill_buf().await?;
        if available.is_empty() {
            return Ok(None);
        } else if self.to_pass == 0 {
            return self.next_header().await.map(Some);
        }
        let part = Bytes::copy_from_slice(&available[..available.len().min(self.to_pass as usize)]);
        self.from.consume(part.len());
        self.to_pass -= part.len() as u64;
        Ok(Some(part))
    }

    /// A fixed header is one byte, and then the packet's length in up to four groups of seven bits, the lowest first.
    async fn next_header(&mut self) -> io::Result<Bytes> {
        let mut header = vec![self.from.read_u8().await?];
        let mut length = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.from.read_u8().await?;
            length |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                self.to_pass = length.min(self.max_bytes);
                self.to_drop = length - self.to_pass;
                header.extend(encode_length(self.to_pass));
                return Ok(header.into());
            }
        }
        Err(io::Error::new(
            ErrorKind::InvalidData,
            "it does not speak MQTT",
        ))
    }
}

fn encode_length(mut length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
    bytes
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn packets(lengths: &[u64]) -> Vec<u8> {
        let packet = |length: &u64| {
            [
                vec![0x32],
                encode_length(*length),
                (0..*length).map(|byte| byte as u8).collect(),
            ]
        };
        lengths.iter().flat_map(packet).flatten().collect()
    }

    #[test]
    fn lengths_are_written_as_the_standard_has_them() {
        let encoded = [0, 127, 128, 16_383, 16_384].map(encode_length);
        assert_eq!(
            encoded,
            [
                &[0][..],
                &[0x7f],
                &[0x80, 1],
                &[0xff, 0x7f],
                &[0x80, 0x80, 1]
            ]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

        #[test]
        fn only_the_ends_of_long_packets_are_lost(
            lengths in prop::collection::vec(prop_oneof![0..300u64, 0..40_000u64], 0..8),
            max in 100..20_000u64,
        ) {
            let mut passed = Vec::new();
            let sent = packets(&lengths);
            truncated(&sent[..], max as usize).read_to_end(&mut passed).now_or_never().unwrap().unwrap();
            prop_assert!(passed == packets(&Vec::from_iter(lengths.iter().map(|length| max.min(*length)))));
        }
    }
}
