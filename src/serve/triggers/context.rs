//! What the task of a schedule or a trigger is given.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::base::names::Label;
use crate::serve::outputs::Outputs;
use crate::serve::server::Server;

#[derive(Clone)]
pub struct Context {
    pub server: Arc<Server>,
    pub outputs: Arc<Outputs>,
    pub name: Label,
    /// Once this is cancelled the task begins no call, and ends when its running call has.
    pub stop: CancellationToken,
}
