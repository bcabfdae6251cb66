//! Turns a seed into rounds of overlapping faults.

use std::time::Duration;

use fastrand::Rng;

use super::NODES;
use super::network::{Link, PLANES, Plane};
use super::workload::MEMBERS;

const FAULTS_IN_A_ROUND_MAX: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    /// And once more while it recovers.
    KillTwice,
    KillAll,
    Terminate,
    Freeze,
    /// A node loses every link.
    Isolate,
    /// Two nodes lose their link on one plane.
    Cut(Plane),
    /// Nothing that a node sends, or nothing that is sent to it, arrives.
    CutOneWay(Plane),
    /// A node's connections break.
    Reset,
    /// They break and its ports refuse new ones, so that it seems dead while it serves clients.
    Reject,
}

/// Dealt and shuffled again, so that a run of this length has every kind.
pub const DECK: [Fault; 16] = [
    Fault::Kill,
    Fault::Kill,
    Fault::Kill,
    Fault::KillTwice,
    Fault::KillAll,
    Fault::Terminate,
    Fault::Terminate,
    Fault::Freeze,
    Fault::Freeze,
    Fault::Isolate,
    Fault::Cut(Plane::Replication),
    Fault::Cut(Plane::Control),
    Fault::CutOneWay(Plane::Replication),
    Fault::CutOneWay(Plane::Control),
    Fault::Reset,
    Fault::Reject,
];

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Kill(Vec<i32>),
    Terminate(i32),
    /// As soon as the node's last process has ended.
    Start(i32),
    Freeze(i32),
    Thaw(i32),
    Cut(Vec<Link>),
    Mend(Vec<Link>),
    Reset(Vec<Link>),
    Refuse(i32),
    Admit(i32),
    /// No fault: a member leaves the group and joins it again, to resume from committed offsets.
    Rejoin(usize),
}

/// Faults that overlap, and have all ended by its last step.
#[derive(Debug, Default, PartialEq)]
pub struct Round {
    pub faults: Vec<Fault>,
    /// In order, each with its time from the round's start.
    pub steps: Vec<(Duration, Step)>,
    /// Those whose process has its fault for this round.
    pub victims: Vec<i32>,
}

pub fn plan(seed: u64, faults: usize) -> Vec<Round> {
    let mut rng = Rng::with_seed(seed);
    let mut dealt = Vec::new();
    while dealt.len() < faults {
        let mut deck = DECK;
        rng.shuffle(&mut deck);
        dealt.extend(deck);
    }
    let mut dealt = dealt.into_iter().take(faults).peekable();
    let mut rounds = Vec::new();
    while dealt.peek().is_some() {
        let mut round = Round::default();
        for _ in 0..rng.usize(3..=FAULTS_IN_A_ROUND_MAX) {
            if let Some(fault) = dealt.next_if(|&fault| round.has_room_for(fault)) {
                round.add(fault, &mut rng);
            }
        }
        if rounds.len() % 3 == 0 {
            round.at(rng.u64(..2000), Step::Rejoin(rng.usize(..MEMBERS)));
        }
        round.steps.sort_by_key(|(time, _)| *time);
        rounds.push(round);
    }
    rounds
}

impl Fault {
    fn victims(self) -> usize {
        match self {
            Fault::KillAll => NODES.len(),
            Fault::Kill | Fault::KillTwice | Fault::Terminate | Fault::Freeze => 1,
            _ => 0,
        }
    }
}

impl Round {
    fn has_room_for(&self, fault: Fault) -> bool {
        self.victims.len() + fault.victims() <= NODES.len()
    }

    fn at(&mut self, ms: u64, step: Step) {
        self.steps.push((Duration::from_millis(ms), step));
    }

    fn add(&mut self, fault: Fault, rng: &mut Rng) {
        self.faults.push(fault);
        let start = rng.u64(..1500);
        // Some end before anything times out, and the others outlast a session.
        let end = start + if rng.u8(..3) == 0 { rng.u64(1..400) } else { rng.u64(800..2000) };
        let mut nodes = NODES;
        rng.shuffle(&mut nodes);
        if fault.victims() > 0 {
            nodes.sort_by_key(|node| self.victims.contains(node));
            self.victims.extend(&nodes[..fault.victims()]);
        }
        let [node, other, _] = nodes;
        let all = links(|link| link.from == node || link.to == node);
        match fault {
            Fault::Kill | Fault::KillTwice | Fault::KillAll => {
                let victims = &nodes[..fault.victims()];
                self.at(start, Step::Kill(victims.into()));
                for &victim in victims {
                    self.at(end + rng.u64(..300) * u64::from(victim != node), Step::Start(victim));
                }
                if fault == Fault::KillTwice {
                    let again = end + rng.u64(5..200);
                    self.at(again, Step::Kill(vec![node]));
                    self.at(again, Step::Start(node));
                }
            }
            Fault::Terminate => {
                self.at(start, Step::Terminate(node));
                self.at(end, Step::Start(node));
            }
            Fault::Freeze => {
                self.at(start, Step::Freeze(node));
                self.at(end, Step::Thaw(node));
            }
            Fault::Isolate => self.cut(all, [start, end], rng),
            Fault::Cut(plane) => {
                let is_between = |link: &Link| [link.from, link.to].contains(&other);
                let cut = all.into_iter().filter(|link| link.plane == plane && is_between(link));
                self.cut(cut.collect(), [start, end], rng);
            }
            Fault::CutOneWay(plane) => {
                let is_mute = rng.bool();
                let cut =
                    all.into_iter().filter(|l| l.plane == plane && (l.from == node) == is_mute);
                self.cut(cut.collect(), [start, end], rng);
            }
            Fault::Reset => self.at(start, Step::Reset(all)),
            Fault::Reject => {
                self.at(start, Step::Refuse(node));
                self.at(start, Step::Reset(all));
                self.at(end, Step::Admit(node));
            }
        }
    }

    /// What a cut held back arrives late, or is lost with its connection.
    fn cut(&mut self, links: Vec<Link>, [start, end]: [u64; 2], rng: &mut Rng) {
        self.at(start, Step::Cut(links.clone()));
        if rng.bool() {
            self.at(end, Step::Reset(links.clone()));
        }
        self.at(end, Step::Mend(links));
    }
}

fn links(wanted: impl Fn(&Link) -> bool) -> Vec<Link> {
    let pairs = NODES.into_iter().flat_map(|from| NODES.map(|to| (from, to)));
    let links = pairs.flat_map(|(from, to)| PLANES.map(|plane| Link { plane, from, to }));
    links.filter(|link| link.from != link.to && wanted(link)).collect()
}

#[test]
fn a_seed_gives_one_plan_with_every_kind_of_fault() {
    assert_eq!(plan(7, 100), plan(7, 100));
    assert_ne!(plan(7, 100), plan(8, 100));
    let mut faults: Vec<_> = plan(7, DECK.len()).into_iter().flat_map(|r| r.faults).collect();
    let mut deck = DECK;
    faults.sort();
    deck.sort();
    assert_eq!(faults, deck);
}
