//! Reads arbitrary bytes as choices, and as damage to do.

/// Extreme numbers: big-endian, little-endian, and as varints.
pub const LIES: &[&[u8]] = &[
    &[0; 4],
    &[0; 8],
    &[0xff; 4],
    &[0xff; 8],
    &[0x7f, 0xff],
    &[0x7f, 0xff, 0xff, 0xff],
    &[0x00, 0x10, 0x00, 0x00],
    &[0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
    &[0x80, 0, 0, 0, 0, 0, 0, 0],
    &[0xff, 0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0xff, 0xff, 0x07],
    &[0xff, 0xff, 0xff, 0xff, 0xff],
    &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
];

const EDIT_COUNTS: &[usize] = &[0, 1, 1, 1, 1, 1, 2, 2, 3, 5];
/// The first kinds of edit leave every other byte where it is.
const KINDS_IN_PLACE: usize = 7;
const KINDS: usize = 11;

/// Once it is used up, every choice is the first.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn some_bytes(&mut self) -> &'a [u8] {
        let count = 1 + self.below(16);
        self.0.split_off(..count.min(self.0.len())).unwrap()
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    pub fn below(&mut self, end: usize) -> usize {
        let width = if end <= 32 { 1 } else { 3 };
        (0..width).map(|at| usize::from(self.byte()) << (8 * at)).sum::<usize>() % end
    }

    pub fn pick<'b, T>(&mut self, choices: &'b [T]) -> &'b T {
        &choices[self.below(choices.len())]
    }

    /// What a faulty writer might make of `sound`.
    pub fn damaged(&mut self, sound: &[u8]) -> Vec<u8> {
        self.edited(sound, KINDS)
    }

    /// What a faulty disk might make of `sound`. The length stays.
    pub fn overwritten(&mut self, sound: &[u8]) -> Vec<u8> {
        self.edited(sound, KINDS_IN_PLACE)
    }

    fn edited(&mut self, sound: &[u8], kinds: usize) -> Vec<u8> {
        let mut bytes = sound.to_vec();
        for _ in 0..*self.pick(EDIT_COUNTS) {
            if bytes.is_empty() {
                break;
            }
            let (len, kind) = (bytes.len(), self.below(kinds));
            let at = self.below(len);
            match kind {
                0 => bytes[at] ^= 1 << self.below(8),
                1 => bytes[at] = self.byte(),
                2 => bytes[at] = bytes[at].wrapping_add_signed(*self.pick(&[1, -1, 2, -2, 4, -4])),
                3 => overwrite(&mut bytes[at..], LIES[self.below(LIES.len())]),
                4 => overwrite(&mut bytes[at..], self.some_bytes()),
                5 => {
                    let from = self.below(len);
                    let count = (1 << self.below(9)).min(len - from.max(at));
                    bytes.copy_within(from..from + count, at);
                }
                6 => bytes[at..len.min(at + (1 << self.below(13)))].fill(0),
                7 => drop(bytes.splice(at..=at, self.pick(LIES).iter().copied())),
                8 => drop(bytes.splice(at..at, self.some_bytes().iter().copied())),
                9 => drop(bytes.drain(at..len.min(at + 1 + self.below(32)))),
                _ => bytes.truncate(at),
            }
        }
        bytes
    }
}

fn overwrite(place: &mut [u8], with: &[u8]) {
    place.iter_mut().zip(with).for_each(|(old, new)| *old = *new);
}
