//! The kernel's two ways to write a set of cores.

use std::collections::BTreeSet;

pub(super) type CpuSet = BTreeSet<usize>;

/// As many as Linux can be built for.
const CORES_MAX: usize = 8192;

/// Reads `0-3,8`. The kernel writes an empty set as nothing or as `(null)`.
pub(super) fn from_list(list: &str) -> CpuSet {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CORES_MAX))
    };
    list.split(',').filter_map(range).flatten().collect()
}

pub(super) fn to_list(cores: &CpuSet) -> String {
    let cores = Vec::from_iter(cores);
    let runs = cores.chunk_by(|&&a, &&b| a + 1 == b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Reads hexadecimal words of 32 bits, the highest first, separated by commas.
pub(super) fn from_mask(mask: &str) -> CpuSet {
    let words = mask.rsplit(',').map(|word| u32::from_str_radix(word, 16).unwrap_or(0));
    let cores = |(at, word): (usize, u32)| {
        (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 32 * at + bit)
    };
    words.enumerate().flat_map(cores).collect()
}

pub(super) fn to_mask(cores: &CpuSet) -> String {
    let mut words = vec![0u32; cores.last().map_or(0, |last| last / 32) + 1];
    cores.iter().for_each(|core| words[core / 32] |= 1 << (core % 32));
    words.iter().rev().map(|word| format!("{word:x}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_masks_name_the_same_cores() {
        let cores = from_list("0-2,5,32-33,64");
        assert_eq!(to_list(&cores), "0-2,5,32-33,64");
        assert_eq!(to_mask(&cores), "1,3,27");
        assert_eq!(from_mask("00000001,00000003,00000027"), cores);
        assert!(from_list("(null)").is_empty() && from_list("").is_empty());
    }
}
