//! Starting a server: its folders' skills, its background tasks and its signal handlers.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::folders::Folders;
use super::maintenance;
use super::server::Server;
use crate::base::signals;
use crate::policy::Grants;
use crate::result::{Code, Failure};

/// Starts a server for the published skills and those in `folders`. The folders' skills share the grants in
/// `flags`. This blocks, and the caller must have entered a runtime.
pub fn start(folders: Vec<PathBuf>, flags: Grants) -> Result<Arc<Server>, Failure> {
    raise_descriptor_limit();
    let server = Arc::new(Server::new()?);
    maintenance::start(&server, Folders::new(&server, folders, flags)?)?;
    #[cfg(feature = "redis")]
    tokio::spawn(super::fleet::relay_events(
        Arc::clone(&server),
        server.database.read(|tx| tx.chain_ends())?,
    ));
    tokio::spawn(maintenance::maintain_audit_log(Arc::clone(&server)));
    close_on_signals(&server).map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    Ok(server)
}

/// Each loaded skill holds a descriptor, and each call a dozen. A skill's processes have a limit of their own.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// The first signal lets the running calls finish, and the second cancels them.
fn close_on_signals(server: &Server) -> io::Result<()> {
    let mut steps = [server.closing.clone(), server.abort.clone()].into_iter();
    signals::on_fatal(move |_| {
        if let Some(step) = steps.next() {
            step.cancel();
        }
    })
}
