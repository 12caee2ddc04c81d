//! Decides what a skill gets, from what its manifest asks for and what the operator gives.

use std::path::Path;

use sandbox_runner::{Access, Action, MAX_DEVICES};

use super::file::Policy;
use super::git_settings;
use super::granted::Granted;
use super::grants::Grants;
use super::protected::Protected;
use super::settings::SkillSettings;
use super::share::CREDENTIALS;
use crate::base::id::SkillId;
use crate::base::limits::Limits;
use crate::base::links;
use crate::base::units::Rate;
use crate::manifest::grant::{Grant, flag};
use crate::manifest::needs::Needs;
use crate::result::{Code, Failure};

const MAX_CLIENTS: usize = 32;
/// The variables that open the supervisor's own store. Asking for one is refused outright, because `GRANT_REQUIRED`
/// would suggest granting it.
const OWN_VARIABLES: [&str; 3] = ["SANDBOX_STORE", "SANDBOX_REDIS", "SANDBOX_TOKEN"];

impl Grants {
    /// What a skill gets that asks for these limits and needs. A request that nothing covers is `GRANT_REQUIRED`.
    pub(crate) fn decide(&self, asked: &Limits, needs: &Needs) -> Result<Granted, Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let mut policy_files = self.policy_files.clone();
        let policy = self.load_policy(&mut policy_files).map_err(invalid)?;
        let mut set_limits = self.limits().map_err(invalid)?;
        let grants = self.settings.grants().map_err(invalid)?;
        let mut granted = Granted::new(&policy, &self.settings, &grants).map_err(invalid)?;
        let mut offers = policy.on_request.clone();
        if self.has_shared_policy {
            offers.retain(|offer| !CREDENTIALS.contains(&offer.kind()));
        }
        if let Some(share) = &self.share {
            offers.extend(as_offers(grants, &granted));
            let own = share.own.grants().map_err(invalid)?;
            granted = Granted::new(&policy, &self.settings, &own).map_err(invalid)?;
            for (limit, max) in set_limits.clone().iter() {
                let wanted = asked.get(limit).unwrap_or(policy.limits.amount(limit));
                set_limits.set(limit, wanted.min(max));
            }
            set_limits.overlay(&share.own.limits);
        }

        let needed = needs.all();
        refuse_own_variables(&needed)?;
        let mut missing = missing_limits(asked, &policy, &set_limits);
        let mut is_protected = false;
        for need in &needed {
            if !granted.request(need, &offers) {
                is_protected |= opens_protected_path(need, &granted.protected);
                missing.push(match &self.share {
                    Some(share) => share.flag(need),
                    None => need.kind().flag(&need.value()),
                });
            }
        }
        if !missing.is_empty() {
            let failure = refusal(missing, self.added.as_ref());
            return Err(if is_protected {
                failure.detail("protected", true)
            } else {
                failure
            });
        }

        // Otherwise a skill could write the policy of its next call.
        let files = policy_files
            .keys()
            .filter_map(|file| file.canonicalize().ok());
        granted.protected.read_only.extend(files);
        granted.packages = self.packages.clone();
        granted.api = needs.skills().next().is_some();
        granted.limits.overlay(asked);
        granted.limits.rate = asked
            .rate
            .into_iter()
            .chain(policy.limits.rate)
            .reduce(Rate::slower);
        granted.limits.overlay(&set_limits);
        check_enforceable(&granted).map_err(invalid)?;
        Ok(granted)
    }

    /// Those of these grants that cover something in `needs`.
    pub(crate) fn asked_for(&self, needs: &Needs) -> Vec<Grant> {
        let needed = needs.all();
        let mut grants = self.settings.grants().unwrap_or_default();
        if needed.is_empty() || grants.is_empty() {
            return Vec::new();
        }
        let Ok(policy) = self.load_policy(&mut self.policy_files.clone()) else {
            return Vec::new();
        };
        let with_only = |grants: &[Grant]| Granted::new(&policy, &SkillSettings::default(), grants);
        grants.retain(|grant| {
            let grant = std::slice::from_ref(grant);
            let (Ok(resolved), Ok(mut bare)) = (with_only(grant), with_only(&[])) else {
                return false;
            };
            let offers = as_offers(grant.to_vec(), &resolved);
            needed
                .iter()
                .any(|need| !bare.request(need, &[]) && bare.request(need, &offers))
        });
        grants
    }

    /// What a program with no manifest gets.
    pub(crate) fn decide_without_manifest(&self) -> Result<Granted, Failure> {
        self.decide(&Limits::default(), &Needs::default())
    }
}

/// `grants` as offers that a manifest can match. A manifest's paths are absolute, so those come from `granted`, which
/// has the same grants resolved. A file or folder is offered under both of its names.
fn as_offers(mut grants: Vec<Grant>, granted: &Granted) -> Vec<Grant> {
    grants.retain(|grant| !matches!(grant, Grant::Read(_) | Grant::Write(_) | Grant::Device(_)));
    grants.extend(granted.devices.iter().cloned().map(Grant::Device));
    for path in &granted.paths {
        let offer = match path.access {
            Access::Write => Grant::Write,
            _ => Grant::Read,
        };
        grants.extend([path.named.clone(), path.canonical.clone()].map(offer));
    }
    grants
}

fn refuse_own_variables(needed: &[Grant]) -> Result<(), Failure> {
    for need in needed {
        if let Grant::Env(name) | Grant::Secret(name) = need
            && OWN_VARIABLES.contains(&&*name.0)
        {
            return Err(Code::INVALID_MANIFEST.because(format!(
                "a skill cannot ask for {}, which opens the sandbox's own store",
                name.0
            )));
        }
    }
    Ok(())
}

/// The flags for the limits that a manifest asks for above the policy's ceiling, and that the operator has not set.
fn missing_limits(asked: &Limits, policy: &Policy, set: &Limits) -> Vec<String> {
    asked
        .iter()
        .filter(|(limit, amount)| *amount > policy.ceiling(*limit) && set.get(*limit).is_none())
        .map(|(limit, amount)| flag(limit.key(), &limit.unit().show(amount)))
        .collect()
}

fn opens_protected_path(need: &Grant, protected: &Protected) -> bool {
    let (Grant::Read(named) | Grant::Write(named)) = need else {
        return false;
    };
    let root = Path::new("/");
    let is_named_by_git = |path: &Path| {
        let mut named = path
            .ancestors()
            .flat_map(|top| git_settings::named_paths(&top.join(".git"), protected));
        named.any(|named| path.starts_with(named))
    };
    let is_write = matches!(need, Grant::Write(_));
    [named, &links::follow(named).end].into_iter().any(|path| {
        protected.hides(root, path)
            || (is_write && (protected.freezes(root, path) || is_named_by_git(path)))
    })
}

fn refusal(flags: Vec<String>, added: Option<&SkillId>) -> Failure {
    let all = flags.join(" ");
    let failure = Code::GRANT_REQUIRED.because(format!(
        "the skill asks for more than it was granted: {all}"
    ));
    let remedy = match added {
        Some(id) => format!("run: sandbox grant {id} {all}"),
        None => format!("add: {all}"),
    };
    failure
        .suggest(format!("If you trust it with that, {remedy}"))
        .detail("flags", flags)
}

fn check_enforceable(granted: &Granted) -> Result<(), String> {
    if granted.devices.len() > MAX_DEVICES || granted.clients.len() > MAX_CLIENTS {
        return Err(format!(
            "a program can have at most {MAX_DEVICES} devices and {MAX_CLIENTS} clients"
        ));
    }
    if granted.egress_ports() > 0 && granted.syscalls.get("socket") != Action::Allow {
        return Err(
            "a granted host, client or $SKILL_API needs sockets, which the policy denies".into(),
        );
    }
    Ok(())
}
