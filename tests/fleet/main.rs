//! Several nodes on PostgreSQL and Redis, an OCI registry and S3: each a real server that the test starts.

#![cfg(all(
    feature = "postgres",
    feature = "redis",
    feature = "oci",
    feature = "snapshots"
))]

mod jobs;
mod nodes;
mod oci;
mod snapshots;
mod store;
#[path = "../support/mod.rs"]
mod support;

use support::Fixture;
use support::http::Served;
use support::services::Service;

/// Three nodes, each with a state folder of its own and a server. The first publishes.
struct Fleet {
    servers: [Served; 3],
    nodes: [Fixture; 3],
    postgres: Service,
    redis: Service,
}

impl Fleet {
    /// `config` is each node's.
    fn new(config: &str) -> Self {
        let postgres = Service::postgres("");
        let redis = Service::redis();
        let nodes = ["a", "b", "c"].map(|name| {
            let mut node = Fixture::empty();
            node.env = [
                ("SANDBOX_STORE", postgres.url()),
                ("SANDBOX_REDIS", redis.url()),
                ("SANDBOX_NODE", name.into()),
            ]
            .into();
            node.write("home/config.toml", config);
            node
        });
        let mut servers = std::thread::scope(|scope| {
            nodes
                .each_ref()
                .map(|node| scope.spawn(|| node.serve(&[])))
                .map(|started| started.join().unwrap())
        });
        let token = String::from_iter(servers.iter().map(|server| server.token.as_str()));
        servers
            .iter_mut()
            .for_each(|server| server.token = token.clone());
        Self {
            servers,
            nodes,
            postgres,
            redis,
        }
    }

    fn redis_says(&self, words: &str) -> String {
        let said = std::process::Command::new("redis-cli")
            .args(["-u", &self.redis.url()])
            .args(words.split(' '))
            .output();
        String::from_utf8(said.unwrap().stdout)
            .unwrap()
            .trim()
            .into()
    }
}
