//! Which step of a flow comes next, and how the flow ends. No step is run here.

use crate::manifest::plan::{ANY, Index, Link, Plan, Step};
use crate::result::{Code, Failure, Level, Status};

pub struct Routing<'a> {
    plan: &'a Plan,
    links: Vec<Vec<Link>>,
    states: Vec<State>,
    /// For each step that began, the failed step whose route it is on.
    causes: Vec<Option<Index>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Waiting,
    Running,
    Skipped,
    Succeeded,
    /// With its handler.
    Failed(Option<Index>),
    Recovered(Index),
}

impl<'a> Routing<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let count = plan.steps.len();
        Self {
            plan,
            links: (0..count).map(|index| plan.links(index)).collect(),
            states: vec![State::Waiting; count],
            causes: vec![None; count],
        }
    }

    pub fn state(&self, step: Index) -> State {
        self.states[step]
    }

    pub fn cause(&self, step: Index) -> Option<Index> {
        self.causes[step]
    }

    /// The steps that can begin now.
    pub fn ready(&self) -> impl Iterator<Item = Index> {
        self.plan
            .order
            .iter()
            .copied()
            .filter(|step| self.states[*step] == State::Waiting && self.way_to(*step).is_some())
    }

    /// Whether a failure with no route has ended the flow.
    pub fn is_halted(&self) -> bool {
        self.states.contains(&State::Failed(None))
    }

    pub fn begin(&mut self, step: Index) {
        (self.states[step], self.causes[step]) = (State::Running, self.way_to(step).flatten());
    }

    pub fn skip(&mut self, step: Index) {
        self.states[step] = State::Skipped;
    }

    /// A handler that recovers takes the place of the step that failed, and so of any that one was to take.
    pub fn succeed(&mut self, step: Index) {
        self.states[step] = State::Succeeded;
        let mut standing_in = step;
        while let Some(failed) =
            self.causes[standing_in].filter(|_| self.plan.steps[standing_in].recovers)
        {
            if let State::Failed(Some(handler)) = self.states[failed] {
                self.states[failed] = State::Recovered(handler);
            }
            standing_in = failed;
        }
    }

    pub fn fail(&mut self, step: Index, failure: &Failure) {
        self.states[step] = State::Failed(route(&self.plan.steps[step], failure));
    }

    /// The step whose failure is the flow's: the first on the way to one that had no route, or else
    /// the first that nothing recovered.
    pub fn culprit(&self) -> Option<Index> {
        let find = |wanted: fn(State) -> bool| {
            self.plan
                .order
                .iter()
                .copied()
                .find(|step| wanted(self.states[*step]))
        };
        let failed = find(|state| state == State::Failed(None))
            .or_else(|| find(|state| matches!(state, State::Failed(_))));
        self.open(failed).last()
    }

    /// The last step that succeeded, of those on the route of `failed` if that is given.
    pub fn last(&self, failed: Option<Index>) -> Option<Index> {
        let is_on_route = |step: &Index| {
            failed.is_none_or(|failed| self.open(self.causes[*step]).any(|cause| cause == failed))
        };
        self.plan
            .order
            .iter()
            .copied()
            .filter(is_on_route)
            .rfind(|step| self.states[*step] == State::Succeeded)
    }

    /// `failed` and the failures that led to it, as far as they stand.
    pub fn open(&self, failed: Option<Index>) -> impl Iterator<Item = Index> {
        std::iter::successors(failed, |failed| self.causes[*failed])
            .filter(|failed| matches!(self.states[*failed], State::Failed(_)))
    }

    /// If the step has been reached, the failure on whose route.
    fn way_to(&self, step: Index) -> Option<Option<Index>> {
        let links = &self.links[step];
        let needs = self.plan.steps[step].needed();
        let inherited = |from: Index| self.open(self.causes[from]).next();
        let taken = |link: &Link| match (*link, self.states[link.from()]) {
            (Link::After(from), State::Succeeded | State::Skipped) => Some(inherited(from)),
            (Link::Failure(from), State::Failed(Some(handler)) | State::Recovered(handler))
                if handler == step =>
            {
                Some(Some(from))
            }
            _ => None,
        };
        let linked = links
            .iter()
            .find_map(taken)
            .or(links.is_empty().then_some(None))?;
        let has_needs = needs
            .iter()
            .all(|need| self.states[*need] == State::Succeeded);
        has_needs.then(|| linked.or_else(|| needs.iter().find_map(|need| inherited(*need))))
    }
}

fn route(step: &Step, failure: &Failure) -> Option<Index> {
    let to = |key: &str| step.on_failure.get(key).map(|handler| handler.value);
    let status = Status::of(Some(failure)).name();
    // A skill must not pick a route by naming its error after a status.
    let is_code = failure.code != ANY && !Status::NAMES.contains(&failure.code.as_str());
    let by_code = to(&failure.code).filter(|_| is_code);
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

    /// Its routes, a need, and whether it recovers and whether it fails.
    type Sketch = ([Option<Pick>; 3], bool, bool);

    fn plan(sketches: &[Sketch]) -> Plan {
        let step = |(index, ([success, failure, need], recovers, _)): (usize, &Sketch)| {
            let later = |pick: &Option<Pick>| {
                Some(format!(
                    "s{}",
                    index
                        + 1
                        + pick
                            .filter(|_| index + 1 < sketches.len())?
                            .index(sketches.len() - index - 1)
                ))
            };
            let needs = need
                .filter(|_| index > 0)
                .map(|need| [format!("s{}", need.index(index))]);
            json!({"id": format!("s{index}"), "skill": "a", "on_success": later(success), "on_failure": later(failure), "needs": needs, "recovers": recovers})
        };
        let file =
            json!({"name": "f", "steps": Vec::from_iter(sketches.iter().enumerate().map(step))});
        plan::read(&Document::new("flow.yaml", file.to_string().as_bytes()).unwrap())
            .unwrap()
            .1
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

            #[test]
            fn in_any_order_a_step_runs_once_and_a_failure_stands_unless_recovered(sketches in prop::collection::vec(any::<Sketch>(), 1..8), picks: [Pick; 8]) {
    let plan = plan(&sketches);
    let failure = Code::INVALID_INPUT.because("");
    let mut routing = Routing::new(&plan);
    let mut running = Vec::new();
    let mut ended = Vec::new();
                for pick in picks {
                    for step in Vec::from_iter(routing.ready().filter(|_| !routing.is_halted())) {
                        prop_assert!(!ended.contains(&step) && !running.contains(&step));
                        prop_assert!(plan.steps[step].needed().iter().all(|need| ended.contains(need) && !sketches[*need].2));
                        let unreachable = format!("\"s{step}\" is unreachable");
                        prop_assert!(!plan.mistakes.iter().any(|mistake| mistake.contains(&unreachable)));
                        routing.begin(step);
                        running.push(step);
                    }
                    if !running.is_empty() {
                        let step = running.remove(pick.index(running.len()));
                        if sketches[step].2 { routing.fail(step, &failure) } else { routing.succeed(step) }
                        ended.push(step);
                    }
                }
                prop_assert!(running.is_empty() && ended.contains(&0));
                let any_failed = ended.iter().any(|step| sketches[*step].2);
                let any_recovered = ended.iter().any(|step| sketches[*step].1 && !sketches[*step].2);
                prop_assert!(routing.culprit().is_none_or(|step| sketches[step].2 && ended.contains(&step)));
                prop_assert!(routing.culprit().is_some() || !any_failed || any_recovered);
                prop_assert!(routing.culprit().is_some() || !routing.is_halted());
            }
        }
}
