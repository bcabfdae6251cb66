use super::*;

const NEW: FeatureLevel = FeatureLevel::LATEST;
const OLD: FeatureLevel = FeatureLevel::V1;

impl Cluster {
    pub(super) fn at_first_level(mut self) -> Self {
        Arc::make_mut(&mut self.image).feature_level = OLD;
        self
    }

    fn say(&mut self, levels: &mut BrokerLevels, node: i32, level: FeatureLevel) {
        let epoch = self.broker(node).epoch;
        self.step(|_, draft, _| levels.note(draft, NodeId(node), epoch, level));
    }

    /// The level afterwards, and who holds it back.
    fn raise(&mut self, levels: &BrokerLevels, other: FeatureLevel) -> (FeatureLevel, Vec<NodeId>) {
        let behind =
            self.step(|_, draft, _| levels.raise_feature_level(draft, [(NodeId(9), other)]));
        (self.image.feature_level, Vec::from_iter(behind))
    }
}

#[test]
fn the_level_rises_with_the_last_node_and_never_falls() {
    let (mut cluster, mut levels) =
        (Cluster::new(2, &[]).at_first_level(), BrokerLevels::default());
    cluster.say(&mut levels, 1, NEW);
    assert_eq!(cluster.raise(&levels, NEW), (OLD, nodes(&[2])));
    cluster.say(&mut levels, 2, FeatureLevel(NEW.0 + 1));
    assert_eq!(cluster.raise(&levels, OLD), (OLD, nodes(&[9])));
    assert_eq!(cluster.raise(&levels, NEW), (NEW, vec![]));
    assert_eq!(cluster.raise(&BrokerLevels::default(), OLD), (NEW, vec![]));
}

#[test]
fn a_brokers_word_ends_with_its_process() {
    let (mut cluster, mut levels) =
        (Cluster::new(1, &[]).at_first_level(), BrokerLevels::default());
    cluster.say(&mut levels, 1, NEW);
    cluster.kill(1);
    assert_eq!(cluster.raise(&levels, NEW), (OLD, nodes(&[1])));
    cluster.start(1);
    assert_eq!(cluster.raise(&levels, NEW), (OLD, nodes(&[1])));
    cluster.ask(Request::UnregisterBroker(NodeId(1)));
    assert_eq!(cluster.raise(&levels, NEW), (NEW, vec![]));
}

#[test]
fn a_credential_is_dated_from_level_2_on_and_a_new_password_keeps_the_date() {
    let mut cluster = Cluster::new(1, &[]).at_first_level();
    let key = ("u".to_owned(), crate::config::ScramHash::Sha256);
    let set = |cluster: &mut Cluster, salt: Option<u8>| {
        let keys = salt.map(|salt| Credential { salt: vec![salt], ..Credential::default() });
        cluster.ask(Request::ChangeGrants(vec![vec![GrantChange::Credential(key.clone(), keys)]]));
        cluster.image.grants.credentials.get(&key).map(|credential| credential.created)
    };
    assert_eq!([Some(1), None].map(|salt| set(&mut cluster, salt)), [Some(0), None]);
    Arc::make_mut(&mut cluster.image).feature_level = NEW;
    let next = cluster.image.version + 1;
    let dates = [Some(1), Some(2), None, Some(2)].map(|salt| set(&mut cluster, salt));
    assert_eq!(dates, [Some(next), Some(next), None, Some(next + 3)]);
}
