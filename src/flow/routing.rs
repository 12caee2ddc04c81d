//! Which step of a flow comes next, and how the flow ends. No step is run here.

use crate::manifest::plan::{ANY, Index, Link, Plan, Step};
use crate::result::{Code, Failure, Level, Status};

pub struct Routing<'a> {
    plan: &'a Plan,
    links: Vec<Vec<Link>>,
    states: Vec<StepState>,
    /// For each step that began, the failed step whose route it is on.
    causes: Vec<Option<Index>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    Waiting,
    Running,
    Skipped,
    Succeeded,
    /// Holds the step that handles the failure, if it has a route.
    Failed(Option<Index>),
    /// The step failed, and its failure's route recovered. Holds the step that handled the failure.
    Recovered(Index),
}

impl<'a> Routing<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let count = plan.steps.len();
        Self {
            plan,
            links: (0..count).map(|index| plan.links(index)).collect(),
            states: vec![StepState::Waiting; count],
            causes: vec![None; count],
        }
    }

    pub fn state(&self, step: Index) -> StepState {
        self.states[step]
    }

    pub fn cause(&self, step: Index) -> Option<Index> {
        self.causes[step]
    }

    /// The steps that can begin now.
    pub fn ready(&self) -> impl Iterator<Item = Index> {
        self.plan.order.iter().copied().filter(|step| {
            self.states[*step] == StepState::Waiting && self.reached_by(*step).is_some()
        })
    }

    /// Whether a failure with no route has ended the flow.
    pub fn is_halted(&self) -> bool {
        self.states.contains(&StepState::Failed(None))
    }

    pub fn begin(&mut self, step: Index) {
        self.causes[step] = self.reached_by(step).flatten();
        self.states[step] = StepState::Running;
    }

    pub fn skip(&mut self, step: Index) {
        self.states[step] = StepState::Skipped;
    }

    /// A step with `recovers` takes the place of the failed step whose route it is on. If that step has `recovers` too,
    /// the failure before it is recovered as well, and so on.
    pub fn succeed(&mut self, step: Index) {
        self.states[step] = StepState::Succeeded;
        let mut current = step;
        while self.plan.steps[current].recovers
            && let Some(failed) = self.causes[current]
        {
            if let StepState::Failed(Some(handler)) = self.states[failed] {
                self.states[failed] = StepState::Recovered(handler);
            }
            current = failed;
        }
    }

    pub fn fail(&mut self, step: Index, failure: &Failure) {
        self.states[step] = StepState::Failed(route(&self.plan.steps[step], failure));
    }

    /// The step whose failure is the flow's. It takes a failure that had no route, or else the first that was not
    /// recovered, and follows that back to the earliest unrecovered failure that led to it.
    pub fn root_failure(&self) -> Option<Index> {
        let find = |wanted: fn(StepState) -> bool| {
            self.plan
                .order
                .iter()
                .copied()
                .find(|step| wanted(self.states[*step]))
        };
        let failed = find(|state| state == StepState::Failed(None))
            .or_else(|| find(|state| matches!(state, StepState::Failed(_))));
        self.unrecovered_chain(failed).last()
    }

    /// The last step that succeeded. If `failed` is given, only the steps on its failure's route count.
    pub fn last_success(&self, failed: Option<Index>) -> Option<Index> {
        let is_on_route = |step: &Index| {
            failed.is_none_or(|failed| {
                self.unrecovered_chain(self.causes[*step])
                    .any(|cause| cause == failed)
            })
        };
        self.plan
            .order
            .iter()
            .copied()
            .filter(is_on_route)
            .rfind(|step| self.states[*step] == StepState::Succeeded)
    }

    /// Whether `step` succeeded, and [`Self::last_success`] will never give it, because a later step on the same route
    /// succeeded too.
    pub fn is_superseded(&self, step: Index) -> bool {
        let has_succeeded = |step: Index| self.states[step] == StepState::Succeeded;
        let from_step = self.plan.order.iter().skip_while(|other| **other != step);
        has_succeeded(step)
            && from_step
                .skip(1)
                .any(|later| has_succeeded(*later) && self.causes[*later] == self.causes[step])
    }

    /// `failed` and the failed steps that led to it, latest first, without those that were recovered.
    pub fn unrecovered_chain(&self, failed: Option<Index>) -> impl Iterator<Item = Index> {
        std::iter::successors(failed, |failed| self.causes[*failed])
            .filter(|failed| matches!(self.states[*failed], StepState::Failed(_)))
    }

    /// `None` if the step cannot begin yet. Otherwise it holds the failed step whose route leads here, if any.
    fn reached_by(&self, step: Index) -> Option<Option<Index>> {
        let links = &self.links[step];
        let needs = self.plan.steps[step].needed();
        let inherited = |from: Index| self.unrecovered_chain(self.causes[from]).next();
        let taken = |link: &Link| match (*link, self.states[link.from()]) {
            (Link::After(from), StepState::Succeeded | StepState::Skipped) => Some(inherited(from)),
            (
                Link::Failure(from),
                StepState::Failed(Some(handler)) | StepState::Recovered(handler),
            ) if handler == step => Some(Some(from)),
            _ => None,
        };
        let linked = links
            .iter()
            .find_map(taken)
            .or(links.is_empty().then_some(None))?;
        let has_needs = needs
            .iter()
            .all(|need| self.states[*need] == StepState::Succeeded);
        has_needs.then(|| linked.or_else(|| needs.iter().find_map(|need| inherited(*need))))
    }
}

fn route(step: &Step, failure: &Failure) -> Option<Index> {
    let to = |key: &str| step.on_failure.get(key).map(|handler| handler.value);
    let status = Status::of(Some(failure)).name();
    // A skill must not pick a route by naming its error after a status.
    let is_code = failure.code != ANY && !Status::NAMES.contains(&failure.code.as_str());
    let by_code = if is_code { to(&failure.code) } else { None };
    match failure.level {
        _ if failure.is(Code::CANCELLED) => None,
        _ if failure.is_outcome_unknown() => by_code,
        Level::Unrecoverable => None,
        _ => by_code.or_else(|| to(status)).or_else(|| to(ANY)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index as Pick;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::base::document::Document;
    use crate::manifest::plan;

    /// A random step: its `on_success`, `on_failure` and `needs`, whether it recovers, and whether it fails.
    type StepSpec = ([Option<Pick>; 3], bool, bool);

    fn plan(specs: &[StepSpec]) -> Plan {
        let step = |(index, ([success, failure, need], recovers, _)): (usize, &StepSpec)| {
            let later = |pick: &Option<Pick>| {
                let later_steps = specs.len() - index - 1;
                match pick {
                    Some(pick) if later_steps > 0 => {
                        Some(format!("s{}", index + 1 + pick.index(later_steps)))
                    }
                    _ => None,
                }
            };
            let needs = match need {
                Some(need) if index > 0 => Some([format!("s{}", need.index(index))]),
                _ => None,
            };
            json!({"id": format!("s{index}"), "skill": "a", "on_success": later(success), "on_failure": later(failure), "needs": needs, "recovers": recovers})
        };
        let file =
            json!({"name": "f", "steps": Vec::from_iter(specs.iter().enumerate().map(step))});
        plan::read(&Document::new("flow.yaml", file.to_string().as_bytes()).unwrap())
            .unwrap()
            .1
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn in_any_order_a_step_runs_once_and_a_failure_stands_unless_recovered(specs in prop::collection::vec(any::<StepSpec>(), 1..8), picks: [Pick; 8]) {
            let plan = plan(&specs);
            let failure = Code::INVALID_INPUT.because("");
            let mut routing = Routing::new(&plan);
            let mut running = Vec::new();
            let mut ended = Vec::new();
            let mut superseded: Vec<Index> = Vec::new();
            for pick in picks {
                for step in Vec::from_iter(routing.ready().filter(|_| !routing.is_halted())) {
                    prop_assert!(!ended.contains(&step) && !running.contains(&step));
                    prop_assert!(plan.steps[step].needed().iter().all(|need| ended.contains(need) && !specs[*need].2));
                    let unreachable = format!("\"s{step}\" is unreachable");
                    prop_assert!(!plan.mistakes.iter().any(|mistake| mistake.contains(&unreachable)));
                    routing.begin(step);
                    running.push(step);
                }
                if !running.is_empty() {
                    let step = running.remove(pick.index(running.len()));
                    if specs[step].2 { routing.fail(step, &failure) } else { routing.succeed(step) }
                    ended.push(step);
                    superseded.extend(ended.iter().filter(|step| routing.is_superseded(**step)));
                    for failed in ended.iter().copied().map(Some).chain([None]) {
                        prop_assert!(routing.last_success(failed).is_none_or(|last| !superseded.contains(&last)));
                    }
                }
            }
            prop_assert!(running.is_empty() && ended.contains(&0));
            let any_failed = ended.iter().any(|step| specs[*step].2);
            let any_recovered = ended.iter().any(|step| specs[*step].1 && !specs[*step].2);
            prop_assert!(routing.root_failure().is_none_or(|step| specs[step].2 && ended.contains(&step)));
            prop_assert!(routing.root_failure().is_some() || !any_failed || any_recovered);
            prop_assert!(routing.root_failure().is_some() || !routing.is_halted());
        }
    }
}
