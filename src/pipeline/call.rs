//! What every stage may know of its call. None of it changes once the caller is authenticated.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::limiter::PermitId;
use super::memory;
use super::nesting::CallCounts;
use super::report::Report;
use super::request::{Request, Target};
use super::supervisor::Supervisor;
use crate::base::id::SkillName;
use crate::exec::{Definition, Footprint, Interrupt, Warmup};
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::registry::Lookup;
use crate::result::CallResult;

/// The top of the pipeline. The stages that make calls of their own are handed it, as they cannot import it.
type RunNested =
    for<'a> fn(&'a Supervisor, Target, &'a Request, CancellationToken) -> BoxFuture<'a, CallResult>;

pub struct Call<'a> {
    pub supervisor: &'a Supervisor,
    pub request: &'a Request,
    pub caller: Caller,
    pub execution_id: String,
    pub trace_id: String,
    pub cancel: CancellationToken,
    pub footprint: Footprint,
    span_id: String,
    /// The counts of the calls that this one leads to, unless it is nested and shares its parent's.
    counts: OnceLock<Arc<CallCounts>>,
    run_nested: RunNested,
}

impl<'a> Call<'a> {
    pub fn new(
        supervisor: &'a Supervisor,
        request: &'a Request,
        report: &Report,
        cancel: CancellationToken,
        run_nested: RunNested,
    ) -> Self {
        Self {
            supervisor,
            request,
            caller: report.caller.clone(),
            execution_id: report.result.execution_id.clone(),
            trace_id: report.result.trace_id.clone(),
            cancel,
            footprint: Footprint::new(request.memory.clone()),
            span_id: report.span_id(),
            counts: OnceLock::new(),
            run_nested,
        }
    }

    pub fn interrupt(&self) -> Interrupt<'_> {
        Interrupt {
            cancel: &self.cancel,
            deadline: self.request.nesting.deadline,
        }
    }

    /// How the registry is to resolve `name` for this call.
    pub fn lookup(&self, name: SkillName, flags: Grants) -> Lookup {
        let nesting = &self.request.nesting;
        let pinned = nesting
            .pins
            .as_ref()
            .and_then(|pins| pins.get(&name.to_string()));
        Lookup {
            pinned: pinned.map(|skill| skill.definition.version().clone()),
            name,
            caller: self.caller.clone(),
            flags,
            is_command: false,
            wants_canary: self.request.canary,
            is_confirmed: self.request.confirm,
            warmup: if nesting.parent_permit.is_some() {
                Warmup::OnFirstCall
            } else {
                Warmup::Now
            },
        }
    }

    /// The start of a request that this call of `skill` makes: for the same caller, in the same trace. `permit` is this
    /// call's concurrency permit, if it holds one at that time.
    pub fn child(&self, skill: &Definition, permit: Option<PermitId>) -> Request {
        let nesting = &self.request.nesting;
        let counts = nesting
            .counts
            .as_ref()
            .unwrap_or_else(|| self.counts.get_or_init(Arc::default));
        Request {
            credential: Credential::Known(self.caller.clone()),
            parent: Some((self.trace_id.clone(), self.span_id.clone())),
            session_id: self.request.session_id.clone(),
            nesting: nesting.within(skill, Arc::clone(counts), permit),
            memory: self.request.memory.part(),
            ..Request::default()
        }
    }

    /// Makes a call within this one, through the whole pipeline. `request` begins as [`Self::child`] makes it. The
    /// call has its own part of this one's memory, which ends with it.
    pub async fn make(
        &self,
        target: Target,
        request: &Request,
        cancel: CancellationToken,
    ) -> CallResult {
        let request = Request {
            memory: self.request.memory.part(),
            ..request.clone()
        };
        let bytes = memory::for_input(request.input.len());
        request.memory.grow_for_work(bytes).await;
        (self.run_nested)(self.supervisor, target, &request, cancel).await
    }
}
