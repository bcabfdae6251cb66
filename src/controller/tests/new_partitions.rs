use super::*;

fn grow(
    cluster: &mut Cluster,
    count: i32,
    assignment: Option<&[&[i32]]>,
) -> Result<(), ResponseError> {
    let assignment = assignment.map(|lists| lists.iter().map(|ids| nodes(ids)).collect());
    let topics = vec![NewPartitions { topic: "t".into(), count, assignment }];
    let version = cluster.image.version;
    let foreseen =
        cluster.ask(Request::CreatePartitions { topics: topics.clone(), validate_only: true });
    assert_eq!(cluster.image.version, version);
    let response = cluster.ask(Request::CreatePartitions { topics, validate_only: false });
    assert_eq!(response, foreseen);
    let Response::Outcomes(mut outcomes) = response else { panic!("{response:?}") };
    outcomes.remove(0).map_err(|refusal| refusal.error)
}

#[test]
fn new_partitions_even_out_the_topic_and_leave_the_old_ones_alone() {
    let mut cluster = Cluster::new(3, &[]);
    let lopsided = Layout::Assigned(vec![nodes(&[1, 2]); 2]);
    cluster.create(new_topic("t", lopsided, &[("min.insync.replicas", "2")])).unwrap();
    cluster.create(new_topic("u", Layout::Assigned(vec![nodes(&[3]); 9]), &[])).unwrap();
    let before = cluster.image.topic_named("t").unwrap().partitions.clone();
    grow(&mut cluster, 6, None).unwrap();
    let after = &cluster.image.topic_named("t").unwrap().partitions;
    assert_eq!(after[..2], before);
    assert!(after.iter().all(|partition| partition.min_isr == 2));
    for node in nodes(&[1, 2, 3]) {
        assert_eq!(after.iter().filter(|p| p.leader == Some(node)).count(), 2);
        assert!(after.iter().filter(|p| p.replicas.contains(&node)).count().abs_diff(4) <= 1);
    }
}

#[test]
fn growth_must_fit_the_topic() {
    use ResponseError::{InvalidPartitions, InvalidReplicaAssignment, PolicyViolation};
    let cluster = &mut Cluster::with_partition(&[]);
    assert_eq!([-1, 0, 1].map(|count| grow(cluster, count, None)), [Err(InvalidPartitions); 3]);
    assert_eq!(grow(cluster, i32::MAX, None), Err(PolicyViolation));
    let wrong: [&[&[i32]]; 5] = [&[], &[&[]], &[&[1, 2]], &[&[1, 2, 2]], &[&[1, 2, 9]]];
    for assignment in wrong {
        assert_eq!(grow(cluster, 2, Some(assignment)), Err(InvalidReplicaAssignment));
    }
    assert_eq!(grow(cluster, 2, Some(&[&[3, 1, 2]])), Ok(()));
    assert_eq!(cluster.image.topic_named("t").unwrap().partitions[1].replicas, nodes(&[3, 1, 2]));
}
