//! Asks a controller for the metadata, as a broker does.

use std::io::{Read, Write};
use std::net::TcpStream;

use corelane::metadata::Image;
use corelane::peer::control::Message;

use super::{Cluster, PATIENCE};

impl Cluster {
    /// Waits until this controller is the active one.
    pub fn image(&self, controller: i32) -> Image {
        let mut stream = TcpStream::connect(self.controller_address(controller)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let follow = Message::Follow.encode();
        let length = (follow.len() as u32).to_le_bytes();
        stream.write_all(&[b"CLCTRL\0\x01", &length[..], &follow].concat()).unwrap();
        let mut length = [0; 4];
        stream.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_le_bytes(length) as usize];
        stream.read_exact(&mut frame).unwrap();
        let Ok(Message::Welcome { snapshot, .. }) = Message::decode(&frame) else {
            panic!("controller {controller} sent no metadata")
        };
        Image::default().apply(snapshot).unwrap()
    }
}
