//! Finds the user of this machine who holds one end of a TCP connection.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// The uid of the open socket at `local` that is connected to `remote`.
pub(super) fn find(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let wanted = [local, remote].map(|it| Some((it.ip().to_canonical(), it.port())));
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).find_map(|line| {
        let fields: Vec<_> = line.split_ascii_whitespace().collect();
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
        // A socket that its process has closed has no inode, and is listed as root's.
        ([local, remote].map(parse_address) == wanted && inode != "0").then(|| uid.parse().ok())?
    })
}

/// The kernel prints an address as hexadecimal 32-bit words in the host's byte order.
fn parse_address(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes) {
        Ok(four) => IpAddr::from(four),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_has_an_owner_until_it_is_closed() {
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (local, remote) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
            assert_eq!(find(local, remote), Some(rustix::process::geteuid().as_raw()));
            client.shutdown(std::net::Shutdown::Both).unwrap();
            drop(client);
            // A child that another test has just forked may hold the socket for a moment.
            assert!((0..1000).any(|_| find(local, remote).is_none()));
        }
    }
}
