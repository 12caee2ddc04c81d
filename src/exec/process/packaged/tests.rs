use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use md5::{Digest, Md5};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::survey::Survey;
use super::*;

/// A made-up host with dpkg's records.
struct Debian {
    root: TempDir,
    shared: TempDir,
    withheld: Vec<PathBuf>,
    view: View,
}

impl Debian {
    fn new() -> Self {
        let mut view = View::default();
        view.insert(ETC, Node::ReadOnlyFolder);
        Self {
            root: TempDir::new().unwrap(),
            shared: TempDir::new().unwrap(),
            withheld: Vec::new(),
            view,
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(&path[1..])
    }

    fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), Permissions::from_mode(mode)).unwrap();
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
        self.chmod(path, 0o644);
        for folder in Path::new(path).ancestors().skip(1) {
            self.chmod(folder.to_str().unwrap(), 0o755);
        }
    }

    fn append(&self, path: &str, text: &str) {
        let old = fs::read_to_string(self.path(path)).unwrap_or_default();
        self.write(path, &(old + text));
    }

    /// Installs a program with configuration files, which hold "stock". Its package also lists `others`.
    fn install(&self, name: &str, conffiles: &[&str], others: &[&str]) {
        self.write(&format!("/usr/share/{name}/data"), "");
        let mut stanza = format!("Package: {name}\nConffiles:\n");
        for path in conffiles {
            self.write(path, "stock");
            stanza += &format!(" {path} {}\n", hex::encode(Md5::digest("stock")));
        }
        self.append("/var/lib/dpkg/status", &(stanza + "\n"));
        let list = [&["/."], conffiles, others].concat().join("\n");
        self.write(&format!("/var/lib/dpkg/info/{name}:all.list"), &list);
    }

    fn list(&mut self, path: &str) {
        let bind = Node::Bind {
            source: path.into(),
            access: Access::Read,
            owner: Owner::System,
        };
        self.view.insert(path, bind);
    }

    fn packaged(&self) -> Packaged {
        Packaged {
            root: self.root.path().into(),
            shared_folder: self.shared.path().into(),
            withheld: self.withheld.clone(),
        }
    }

    fn apply(&self) -> (View, Option<EtcCopy>) {
        let mut view = self.view.clone();
        let copy = self.packaged().add_to(&mut view);
        (view, copy)
    }

    /// The files of `/etc` that the rule shows, which must be the same with and without namespaces.
    fn shown(&self) -> Vec<String> {
        let files_in = |top: &Path| {
            let entries = WalkDir::new(top).sort_by_file_name().into_iter().flatten();
            let files = entries.filter(|entry| entry.file_type().is_file());
            let name = |path: &Path| path.strip_prefix(top).unwrap().display().to_string();
            Vec::from_iter(files.map(|file| name(file.path())))
        };
        let (view, copy) = self.apply();
        let mut originals = files_in(&self.path(ETC));
        originals.retain(|name| view.shows(&Path::new(ETC).join(name)));
        assert_eq!(files_in(&copy.unwrap().path), originals);
        originals
    }
}

#[test]
fn a_programs_file_is_shown_only_while_it_is_as_its_package_installed_it() {
    let host = Debian::new();
    let files = ["/etc/maven/m2.conf", "/etc/maven/settings.xml"];
    host.install("maven", &files, &[]);
    assert_eq!(host.shown(), ["maven/m2.conf", "maven/settings.xml"]);
    host.write("/etc/maven/added.xml", "password");
    assert_eq!(host.shown(), ["maven/m2.conf", "maven/settings.xml"]);
    host.write("/etc/maven/settings.xml", "password");
    assert_eq!(host.shown(), ["maven/m2.conf"]);
    host.write("/etc/maven/settings.xml", "stock");
    for closed in [0o640, 0o666] {
        host.chmod("/etc/maven/m2.conf", closed);
        assert_eq!(host.shown(), ["maven/settings.xml"]);
    }
    host.chmod("/etc/maven", 0o750);
    host.install("chromium", &["/etc/chromium.d/flags"], &[]);
    assert_eq!(host.shown(), ["chromium.d/flags"]);
}

#[test]
fn the_settings_of_services_and_logins_are_not_shown_even_unchanged() {
    let host = Debian::new();
    host.install("tool", &["/etc/tool.conf", "/etc/company/token"], &[]);
    host.install("web", &["/etc/web/a"], &["/lib/systemd/system/web.service"]);
    host.install("mail", &["/etc/mail/a"], &["/etc/init.d/mail"]);
    host.install("ssh", &["/etc/ssh/ssh_config"], &[]);
    host.install("mysql", &["/etc/mysql/my.cnf"], &[]);
    host.write("/etc/hostname", "");
    host.write("/usr/bin/hostname", "");
    assert_eq!(host.shown(), ["tool.conf"]);
}

#[test]
fn a_generated_file_is_shown_unless_it_may_hold_the_operators_words() {
    let host = Debian::new();
    for name in ["php", "shop"] {
        host.install(name, &[], &[]);
        let path = format!("/etc/{name}/ini");
        host.write(&path, "made");
        let checksum = hex::encode(Md5::digest("made"));
        host.append("/var/lib/ucf/hashfile", &format!("{checksum}  {path}\n"));
        host.append("/var/lib/ucf/registry", &format!("{name} \t {path}\n"));
    }
    host.install("texmf", &["/etc/texmf/first"], &[]);
    host.write("/usr/sbin/update-texmf", "stock");
    host.write("/etc/texmf/added", "stock");
    host.write("/etc/texmf/web2c/texmf.cnf", "made");
    let all = [
        "php/ini",
        "shop/ini",
        "texmf/first",
        "texmf/web2c/texmf.cnf",
    ];
    assert_eq!(host.shown(), all);

    host.write("/var/lib/dpkg/info/shop.config", "db_input shop/password");
    host.append("/var/lib/dpkg/status", "\n");
    host.chmod("/etc/texmf/web2c/texmf.cnf", 0o640);
    assert_eq!(host.shown(), ["php/ini", "texmf/first"]);
}

#[test]
fn a_folder_of_var_lib_is_shown_if_it_is_public_and_its_program_links_to_it() {
    let mut host = Debian::new();
    let names = ["tex", "unlinked", "service", "private", "denied"];
    for name in names {
        let folder = format!("/var/lib/{name}");
        host.install(name, &[], &[&folder]);
        host.write(&format!("{folder}/data"), "");
        if name != "unlinked" {
            let link = host.path(&format!("/usr/share/{name}/link"));
            symlink(format!("../../..{folder}/data"), link).unwrap();
        }
    }
    host.install("office", &[], &["/var/spool/office"]);
    host.write("/var/spool/office/data", "");
    symlink("/var/spool/office", host.path("/usr/share/office/link")).unwrap();
    let shown = |host: &Debian| {
        let (view, _) = host.apply();
        assert!(view.shows("/var/spool/office/data".as_ref()));
        let is_shown = |name: &&str| view.shows(&Path::new("/var/lib").join(name));
        Vec::from_iter(names.into_iter().filter(is_shown))
    };
    assert_eq!(shown(&host), ["tex", "service", "private", "denied"]);
    host.chmod("/var/lib/private/data", 0o600);
    host.install("daemon", &[], &["/var/lib/service", "/etc/init.d/daemon"]);
    host.withheld.push("/var/lib/denied/data".into());
    assert_eq!(shown(&host), ["tex"]);
}

#[test]
fn a_listed_path_needs_no_mount_while_the_copy_has_all_of_it() {
    let mut host = Debian::new();
    host.install("fonts", &["/etc/fonts/fonts.conf"], &[]);
    host.write("/etc/timezone", "UTC");
    host.list("/etc/fonts");
    host.list("/etc/timezone");
    host.view.insert("/etc/passwd", Node::Text("skill".into()));
    let (view, copy) = host.apply();
    let read = |copy: &Option<EtcCopy>, name| {
        fs::read_to_string(copy.as_ref().unwrap().path.join(name)).unwrap()
    };
    assert_eq!(view.binds().count(), 0);
    assert_eq!(read(&copy, "fonts/fonts.conf"), "stock");
    assert_eq!(read(&copy, "passwd"), "skill");

    host.write("/etc/fonts/local.conf", "");
    host.write("/etc/timezone", "Europe/Oslo");
    let (view, copy) = host.apply();
    assert_eq!(view.binds().count(), 1);
    assert!(view.shows("/etc/fonts/local.conf".as_ref()));
    assert_eq!(read(&copy, "timezone"), "Europe/Oslo");
}

#[test]
fn without_dpkg_or_a_cache_of_ones_own_the_view_stays_as_the_policy_lists_it() {
    let host = Debian::new();
    assert_eq!(host.apply().0, host.view);
    host.install("tool", &["/etc/tool.conf"], &[]);
    let (view, copy) = host.apply();
    assert_ne!(view, host.view);
    drop(copy);
    let cache = host.packaged().probe().unwrap();
    fs::write(cache.join("survey"), "damaged").unwrap();
    assert_eq!(host.shown(), ["tool.conf"]);
    fs::set_permissions(cache, Permissions::from_mode(0o755)).unwrap();
    assert_eq!(host.apply().0, host.view);
    assert!(host.packaged().probe().is_err());
}

#[test]
fn calls_share_one_copy_which_stays_while_it_is_used() {
    let host = Debian::new();
    host.install("tool", &["/etc/tool.conf"], &[]);
    let copies = std::thread::scope(|scope| {
        let calls = [(); 4].map(|()| scope.spawn(|| host.apply().1.unwrap()));
        calls.map(|call| call.join().unwrap())
    });
    let used = &copies[0].path;
    assert!(copies.iter().all(|copy| copy.path == *used));
    let mut unused = Vec::new();
    for _ in 0..10 {
        host.append("/var/lib/dpkg/status", "\n");
        unused.push(host.apply().1.unwrap().path);
    }
    assert!(used.join("tool.conf").exists());
    assert!(unused.iter().any(|path| !path.exists()));
}

#[test]
fn no_name_shows_that_the_operator_added_to_a_services_folder() {
    let host = Debian::new();
    let folders = ["/etc/web", "/etc/web/cli"];
    host.install("web", &["/etc/web/js.conf", "/etc/web/cli/ini"], &folders);
    host.write("/etc/web/sites/added", "");
    for link in ["sites/payroll", "payroll", "cli/module"] {
        symlink("target", host.path("/etc/web").join(link)).unwrap();
    }
    let names = || {
        let (view, copy) = host.apply();
        let top = copy.unwrap().path.join("web");
        let found = WalkDir::new(&top)
            .min_depth(1)
            .sort_by_file_name()
            .into_iter()
            .flatten();
        let names = found.map(|entry| {
            entry
                .path()
                .strip_prefix(&top)
                .unwrap()
                .display()
                .to_string()
        });
        let Some(Node::Copy { listable, .. }) = view.get(ETC.as_ref()) else {
            panic!("{view:?}");
        };
        (
            Vec::from_iter(names).join(" "),
            listable.contains(&"/etc/web".into()),
        )
    };
    let all = "cli cli/ini cli/module js.conf payroll sites sites/payroll";
    assert_eq!(names(), (all.into(), true));
    host.install(
        "server",
        &[],
        &["/etc/web", "/etc/web/sites", "/etc/init.d/server"],
    );
    assert_eq!(names(), ("cli cli/ini cli/module js.conf".into(), false));
}

#[test]
fn a_survey_that_the_rule_cannot_have_made_is_not_trusted() {
    let host = Debian::new();
    host.install("tool", &["/etc/tool.conf"], &[]);
    let is_trusted = |change: &dyn Fn(&mut Survey)| {
        let mut survey = Survey::take(host.root.path()).unwrap();
        change(&mut survey);
        Survey::parse(&postcard::to_stdvec(&survey).unwrap()).is_some()
    };
    assert!(is_trusted(&|_| {}));
    for name in ["/tmp/a", "a/b", "..", ".", ""] {
        assert!(!is_trusted(&|survey| survey.etc[0].name = name.into()));
    }
    for folder in [
        "mnt/mine",
        "etc/tool.conf",
        "var/lib/..",
        "var/lib/unstamped",
    ] {
        assert!(!is_trusted(&|survey| survey
            .data_folders
            .push(folder.into())));
    }
    // An id, and three empty lists.
    assert!(Survey::parse(&[0; 4]).is_none());
}

#[test]
fn a_copy_that_lost_a_file_gets_it_back_and_no_other_user_can_lock_it() {
    let mut host = Debian::new();
    host.install("tool", &["/etc/tool/a"], &[]);
    host.view.insert("/etc/passwd", Node::Text("skill".into()));
    let copy = host.apply().1.unwrap();
    for name in ["passwd", "tool/a"] {
        fs::remove_file(copy.path.join(name)).unwrap();
        host.apply();
        assert!(copy.path.join(name).exists());
    }
    let locked = copy.path.parent().unwrap();
    assert!(fs::File::open(locked).unwrap().try_lock().is_err());
    assert_eq!(locked.metadata().unwrap().permissions().mode() & 0o066, 0);
}

#[test]
fn a_cache_that_stays_locked_is_given_up_and_reported() {
    let host = Debian::new();
    host.install("tool", &["/etc/tool.conf"], &[]);
    let cache = fs::File::open(host.packaged().probe().unwrap()).unwrap();
    cache.lock().unwrap();
    host.append("/var/lib/dpkg/status", "\n");
    let error = host.packaged().probe().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

    #[test]
    fn exactly_the_files_that_are_neither_edited_nor_withheld_are_shown(
        files in prop::collection::btree_map("tool(/[ab]){0,2}/[xy]", any::<bool>(), 1..8),
        withheld in prop::collection::vec("/etc(/tool(/[abx]){0,3})?", 0..3),
    ) {
        let mut host = Debian::new();
        let paths = Vec::from_iter(files.keys().map(|name| format!("/etc/{name}")));
        host.install("tool", &Vec::from_iter(paths.iter().map(String::as_str)), &[]);
        host.withheld = withheld.iter().map(PathBuf::from).collect();
        let mut wanted = Vec::new();
        for ((name, is_edited), path) in files.into_iter().zip(paths) {
            if is_edited {
                host.write(&path, "password");
            } else if !withheld.iter().any(|top| Path::new(&path).starts_with(top)) {
                wanted.push(name);
            }
        }
        prop_assert_eq!(host.shown(), wanted);
    }
}
