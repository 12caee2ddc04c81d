//! The calls that a skill makes through `$SKILL_API`, while it runs.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;

use super::progress::{Call, key};
use super::{CallResult, Denied, Request, Sandbox, Target, dispatch};
use crate::broker::Question;
use crate::failure::{Code, Failure};
use crate::skill::id::SkillName;
use crate::skill::{Grants, Skill};
use crate::text;

const MAX_DENIED: usize = 32;

pub struct Api<'a> {
    pub sandbox: &'a Sandbox,
    pub skill: &'a Skill,
    /// What each of its requests begins as. It is confirmed if the skill's own call was.
    pub request: Request,
}

/// What came of a skill's calls.
#[derive(Default)]
pub struct Served {
    pub denied: Vec<Denied>,
    /// Whether one was refused for where it stood among the calls around it.
    pub hit_a_bound: bool,
}

impl Api<'_> {
    /// Answers until `over`, which cancels the calls that are left. Returns when those are on record.
    pub async fn serve(
        &self,
        mut questions: Receiver<Question>,
        over: &CancellationToken,
    ) -> Served {
        let (mut answers, mut served) = (FuturesUnordered::new(), Served::default());
        loop {
            tokio::select! {
                biased;
                Some(Served { mut denied, hit_a_bound }) = answers.next() => {
                    denied.retain(|new| served.denied.len() < MAX_DENIED && !served.denied.contains(new));
                    served.denied.append(&mut denied);
                    served.hit_a_bound |= hit_a_bound;
                }
                () = over.cancelled(), if !over.is_cancelled() => {}
                Some(question) = questions.recv(), if !over.is_cancelled() => answers.push(self.answer(question, over)),
                else => return served,
            }
        }
    }

    async fn answer(&self, question: Question, over: &CancellationToken) -> Served {
        let (mut request, flags, mut denied) = (self.request.clone(), Grants::new(), None);
        request.nesting.end_within(Some(question.time_left));
        let name = dispatch::read(&question.headers, &question.body).and_then(|(name, asked)| {
            // Its keys are its own, so that it can neither read nor block its caller's calls.
            request.key = asked.key.map(|own| key(&(self.skill.identity(), own)));
            (request.input, request.confirm) = (asked.input, asked.confirm && request.confirm);
            self.check(name, &mut denied)
        });
        let target = match &name {
            Ok(name) => Target::Published(name, &flags),
            Err(refusal) => Target::Refused(None, refusal.clone()),
        };
        let result = self
            .sandbox
            .nested(target, Call::new(&request, over.clone()))
            .await;
        let hit_a_bound = result.is_any(&[Code::CALL_LIMIT, Code::CALL_CYCLE_DETECTED]);
        let _ = question
            .reply
            .send(dispatch::response(&for_a_skill(result)));
        Served {
            denied: Vec::from_iter(denied),
            hit_a_bound,
        }
    }

    fn check(&self, name: String, denied: &mut Option<Denied>) -> Result<String, Failure> {
        let id = SkillName::try_from(name.clone())
            .map_err(|reason| Code::SKILL_NOT_FOUND.because(reason))?
            .id;
        if self.skill.source.manifest.needs.skills.contains(&id) {
            return Ok(name);
        }
        *denied = Some(Denied {
            kind: "skill".into(),
            name: id.to_string(),
            flag: None,
        });
        let failure =
            Code::PERMISSION_DENIED.because(format!("{} may not call {id}", self.skill.id()));
        Err(failure.suggest(format!(
            "List it under needs.skills, and pass --allow-skill {}",
            text::shell_word(id.as_str())
        )))
    }
}

/// Whoever its caller is, a skill is no admin.
fn for_a_skill(mut result: CallResult) -> CallResult {
    (result.stderr, result.warnings) = Default::default();
    result
        .fallback
        .iter_mut()
        .for_each(|fallback| fallback.alert = None);
    result
}
