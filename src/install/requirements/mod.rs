//! Which packages a skill asks for. This reads files, and neither runs nor fetches anything.

mod commands;
mod files;
mod imports;
mod known;
mod list;

use crate::author::import::Scripts;
use crate::manifest::folder::Folder;
pub use list::Found;
use list::List;

/// `extra` is what the operator adds, each as [`check_extra`] takes it.
pub fn find(folder: &Folder, instructions: &str, scripts: &Scripts, extra: &[String]) -> Found {
    let scripts: Vec<_> = scripts.entries().chain(scripts.helpers()).collect();
    let mut list = List::default();
    for written in extra {
        list.add("--with", written);
    }
    files::read(&mut list, folder, &scripts);
    let instructions = commands::Instructions::read(instructions);
    instructions.add_installs(&mut list, folder);
    imports::read(&mut list, &scripts, &instructions);
    list.finish(extra)
}

/// Checks a value of `--with`: a Python requirement, or `npm:` and a Node one.
pub fn check_extra(written: &str) -> Result<String, String> {
    list::Requirement::parse(written)?;
    Ok(written.into())
}

#[cfg(test)]
mod tests;
mod warnings;
