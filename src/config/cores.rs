//! Parses lists of cores, such as `shard.cores`.

use super::key::items;
use super::{Result, quoted, refuse};

/// The cores that the calling thread may run on, in rising order.
pub fn allowed_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect()
}

/// Expands a list such as `0-3,8`, which must name each core once and only `allowed` ones.
/// `setting` names the list in messages.
pub fn parse_cores(setting: &str, list: &str, allowed: &[usize]) -> Result<Vec<usize>> {
    let mut cores = Vec::new();
    for item in items(list) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = match (first.trim().parse::<usize>(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => first..=last,
            _ => refuse!("{setting} has {}, expected cores and ranges such as 0-3,8", quoted(item)),
        };
        for core in range {
            if !allowed.contains(&core) {
                refuse!("{setting} names core {core}, but this process may only use {allowed:?}");
            }
            if cores.contains(&core) {
                refuse!("{setting} names core {core} twice; a core runs one shard");
            }
            cores.push(core);
        }
    }
    if cores.is_empty() {
        refuse!("{setting} names no core; give cores and ranges such as 0-3,8");
    }
    Ok(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOWED: &[usize] = &[0, 1, 2, 3, 8];

    #[test]
    fn ranges_expand_in_the_order_written() {
        assert_eq!(parse_cores("cores", "0-3,8", ALLOWED).unwrap(), ALLOWED);
        assert_eq!(parse_cores("cores", "8, 1 - 2,", ALLOWED).unwrap(), [8, 1, 2]);
    }

    #[test]
    fn bad_lists_name_their_fault() {
        for (list, fault) in [
            ("0-18446744073709551615", "core 4, but"),
            ("0-2,1", "core 1 twice"),
            ("3-1", "\"3-1\""),
            ("-1", "\"-1\""),
            ("all", "\"all\""),
            (",", "no core"),
        ] {
            let error = parse_cores("cores", list, ALLOWED).unwrap_err().to_string();
            assert!(error.contains(fault), "{list}: {error}");
        }
    }
}
