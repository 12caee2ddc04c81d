//! `run --skill`: a command with a published skill's folder, packages and grants, which is recorded as a call is.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Instant;

use serde_json::json;

use super::session::AdminSession;
use crate::base::digest::Hasher;
use crate::base::id::SkillName;
use crate::base::{clock, text};
use crate::manifest::grant::GrantKind;
use crate::policy::Grants;
use crate::policy::access::{ADMIN, RUN_CODE};
use crate::registry::{open_release, with_packages};
use crate::result::{Code, Failure, Source, Status};
use crate::store::{Kind, Lease, Record};

const ACTION: &str = "run a command with a skill";

/// A command that the store knows to have begun. If its process dies, it is recorded as lost.
pub struct SkillRun<'a> {
    pub folder: PathBuf,
    pub grants: Grants,
    session: &'a AdminSession<'a>,
    record: Record,
    began: Instant,
    _lease: Lease,
}

impl AdminSession<'_> {
    pub fn begin_run(
        &self,
        name: &SkillName,
        flags: &Grants,
        argv: &[OsString],
        execution_id: &str,
    ) -> Result<SkillRun<'_>, Failure> {
        let host = &self.supervisor.host;
        let owner = self.store.read_or_empty(|tx| tx.owner_of(name))?;
        let release = self.release(&owner)?;
        if release.deprecated && name.is_unversioned() {
            return Err(Code::SKILL_NOT_FOUND.because(format!("{owner} is deprecated")));
        }
        let (source, grants) = open_release(host, self.store, &release, flags)?;
        // A command would get around a published skill's contract, or around its question to the user.
        let is_for_commands = release.added.is_some() && !source.manifest.confirm;
        let needed = if is_for_commands { RUN_CODE } else { ADMIN };
        self.record_refusal(
            ACTION,
            Some(&release.skill_id),
            self.caller.require([needed], ACTION),
        )?;
        let mut grants = with_packages(host, &release, grants)?;
        grants.settings.take(GrantKind::State);

        let mut arguments = Hasher::default();
        arguments.add_entry(&Vec::from_iter(argv.iter().map(|word| word.as_bytes())));
        let program = argv
            .first()
            .map(|word| word.to_string_lossy())
            .unwrap_or_default();
        let record = Record {
            digest: Some(release.digest.clone()),
            execution_id: Some(execution_id.into()),
            input_hash: Some(arguments.finish()),
            user_id: self.caller.user.clone(),
            status: Some(Status::PermFailure.name().into()),
            code: Some(Code::OUTCOME_UNKNOWN.name.into()),
            source: Some(Source::Sandbox),
            details: json!({"program": text::shorten(&program, 200)}),
            ..self
                .record(Kind::Call)
                .about(&release.skill_id, &release.version)
        };
        self.store.check_disk_space()?;
        let lease = self.store.lease(execution_id)?;
        self.store
            .write(|tx| tx.mark_running(execution_id, &record))?;
        Ok(SkillRun {
            folder: source.folder.path,
            grants,
            session: self,
            record,
            began: Instant::now(),
            _lease: lease,
        })
    }
}

impl SkillRun<'_> {
    /// `failure` is the sandbox's part in how the command ended, if it had one.
    pub fn end(self, exit_code: u8, failure: Option<&Failure>) -> Result<(), Failure> {
        let mut record = self.record;
        let (status, cause) = match failure {
            Some(failure) => (
                Status::of(Some(failure)),
                Some((failure.code.clone(), Source::Sandbox)),
            ),
            None if exit_code == 0 => (Status::Success, None),
            None => (Status::PermFailure, Some(("FAILED".into(), Source::Skill))),
        };
        record.status = Some(status.name().into());
        (record.code, record.source) = cause.unzip();
        record.duration_ms = Some(clock::precise_millis(self.began.elapsed()));
        record.details["exit_code"] = exit_code.into();
        let config = self.session.supervisor.host.config()?;
        self.session.store.write(|tx| {
            tx.mark_ended(record.execution_id.as_deref().unwrap_or_default())?;
            tx.append(record.clone())?;
            tx.prune(&config.audit)
        })
    }
}
