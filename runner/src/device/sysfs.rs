//! What a program sees of `/sys` for its devices. Each device has a folder under `/sys/devices`, and
//! the paths that programs know are links to those. They are followed again for every call, as devices
//! come and go.

use std::borrow::Cow;
use std::fs;
use std::path::{Path, PathBuf};

use super::kind::{DeviceKind, sysfs_entry};
use crate::view::{Access, Node, Owner, SYS_DEVICES, View};

/// Adds a character device's folder, with the links to it by its number and in its class or on its
/// bus.
pub(super) fn add_device(view: &mut View, kind: DeviceKind, number: u64) {
    let entry = sysfs_entry(number);
    let (Ok(folder), Ok(subsystem)) =
        (entry.canonicalize(), entry.join("subsystem").canonicalize())
    else {
        return;
    };
    for needed in needed_by_library(kind)
        .iter()
        .map(Path::new)
        .filter(|path| path.exists())
    {
        add_folder(view, needed);
        linked_folders(needed).for_each(|folder| add_folder(view, &folder));
    }
    let name = folder.file_name().unwrap_or_default();
    add_entry(view, &entry);
    add_entry(view, &subsystem.join(name));
    add_entry(view, &subsystem.join("devices").join(name));
}

/// The folders beyond a device's own that its usual library reads.
fn needed_by_library(kind: DeviceKind) -> &'static [&'static str] {
    match kind {
        // The size of the largest transfer is there.
        DeviceKind::Spi => &["/sys/module/spidev/parameters"],
        // libiio fails unless it can read every sensor that it finds.
        DeviceKind::Iio => &["/sys/bus/iio/devices", "/sys/class/hwmon"],
        _ => &[],
    }
}

/// Adds the link `entry` and the device's folder that it leads to, if it is such a link.
pub(super) fn add_entry(view: &mut View, entry: &Path) {
    if let Some(folder) = device_folder(entry) {
        add_folder(view, &folder);
        if !view.shows(entry) {
            view.link_if_free(entry, &folder);
        }
    }
}

/// For each granted list of devices, such as `/sys/class/thermal`, adds the folders that its links lead
/// to.
pub fn follow_links(view: &mut Cow<View>) {
    let granted = view
        .binds()
        .filter(|(_, source, _, owner)| *owner == Owner::Operator && is_list(source));
    for folder in Vec::from_iter(granted.flat_map(|(_, list, ..)| linked_folders(list))) {
        add_folder(view.to_mut(), &folder);
    }
}

/// A view may hide a device's folder in case a link brings it. This removes those that none has.
pub fn remove_unused_covers(view: &mut Cow<View>) {
    let unused = view.nested().filter(|(path, node, enclosing)| {
        matches!(node, Node::Hidden) && enclosing.is_none() && path.starts_with(SYS_DEVICES)
    });
    for path in Vec::from_iter(unused.map(|(path, ..)| path.to_owned())) {
        view.to_mut().remove(&path);
    }
}

/// Whether `path` is `/sys/class/NAME` or `/sys/bus/NAME/devices`.
fn is_list(path: &Path) -> bool {
    let is_in = |path: &Path, folder: &str| path.parent() == Some(Path::new(folder));
    is_in(path, "/sys/class")
        || (path.ends_with("devices") && path.parent().is_some_and(|bus| is_in(bus, "/sys/bus")))
}

fn linked_folders(list: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(list).into_iter().flatten().flatten();
    entries.filter_map(|entry| device_folder(&entry.path()))
}

fn device_folder(entry: &Path) -> Option<PathBuf> {
    entry
        .canonicalize()
        .ok()
        .filter(|folder| folder.starts_with(SYS_DEVICES))
}

/// Adds `folder`, read-only, unless the view already has it or hides it.
fn add_folder(view: &mut View, folder: &Path) {
    if folder.ancestors().all(|path| view.get(path).is_none()) {
        let bind = Node::Bind {
            source: folder.into(),
            access: Access::Read,
            owner: Owner::System,
        };
        view.insert(folder, bind);
    }
}
