use kafka_protocol::ResponseError::*;

use super::*;
use crate::ids::{LeaderEpoch, PartitionEpoch, TopicId};

#[test]
fn an_accepted_proposal_raises_only_the_partition_epoch() {
    let mut cluster = Cluster::with_partition(&[]);
    for (epoch, isr, eligible) in [(1, &[1, 2, 3][..], &[][..]), (2, &[1, 3], &[]), (3, &[1], &[3])]
    {
        cluster.propose(1, cluster.proposal(isr)).unwrap();
        cluster.expect(Some(1), isr, eligible);
        assert_eq!((cluster.partition().epoch.0, cluster.partition().leader_epoch.0), (epoch, 0));
    }
}

#[test]
fn a_bad_proposal_gets_kafkas_code_and_changes_nothing() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.start(4);
    cluster.kill(1);
    let good = cluster.proposal(&[2, 3]);
    let with = |change: &dyn Fn(&mut IsrProposal)| {
        let mut proposal = good.clone();
        change(&mut proposal);
        proposal
    };
    let before = cluster.image.clone();
    for (sender, proposal, error) in [
        (2, with(&|p| p.partition.topic = TopicId::default()), UnknownTopicId),
        (2, with(&|p| p.partition.index = -1), UnknownTopicOrPartition),
        (2, with(&|p| p.leader_epoch = LeaderEpoch(2)), NotController),
        (2, with(&|p| p.partition_epoch = PartitionEpoch(2)), NotController),
        (2, with(&|p| p.leader_epoch = LeaderEpoch(0)), FencedLeaderEpoch),
        (3, good.clone(), InvalidRequest),
        (
            2,
            IsrProposal { partition_epoch: PartitionEpoch(0), ..cluster.proposal(&[1, 2]) },
            InvalidUpdateVersion,
        ),
        (2, cluster.proposal(&[3]), InvalidRequest),
        (2, cluster.proposal(&[2, 4]), InvalidRequest),
        (2, cluster.proposal(&[2, 2]), InvalidRequest),
        (2, cluster.proposal(&[1, 2]), IneligibleReplica),
        (2, with(&|p| p.isr[1].1.0 -= 1), IneligibleReplica),
    ] {
        assert_eq!(cluster.propose(sender, proposal.clone()), Err(error), "{proposal:?}");
    }
    let stale = Request::AlterIsr {
        leader: NodeId(2),
        broker_epoch: BrokerEpoch(0),
        proposals: vec![good],
    };
    assert_eq!(cluster.ask(stale), Response::AlterIsr(vec![Err(StaleBrokerEpoch)]));
    assert_eq!(cluster.image, before);
}
