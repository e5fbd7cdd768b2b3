//! Available RAM on Linux: the host's figure, or the tightest cgroup's if that is less.

use std::{
    fs,
    path::{Component, Path, PathBuf},
    sync::LazyLock,
};

use crate::{Error, Result};

/// Bytes of RAM that this process can still take without swapping or being killed.
///
/// Every cgroup above the process counts, and clean page cache counts as room, but for what
/// this process has pinned.
pub fn available_ram() -> Result<u64> {
    static GROUPS: LazyLock<Vec<Group>> = LazyLock::new(|| groups(Path::new("/")));
    let pinned = super::PinnedCache::bytes();
    Ok(available(Path::new("/"), &GROUPS)?.saturating_sub(pinned))
}

fn available(root: &Path, groups: &[Group]) -> Result<u64> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo"))
        .map_err(|cause| Error::Os { call: "reading /proc/meminfo", cause })?;
    let kib = field(&meminfo, "MemAvailable:").ok_or(Error::Unsupported("MemAvailable"))?;
    Ok(groups.iter().filter_map(Group::room).fold(kib << 10, u64::min))
}

/// The names of one cgroup version's files and counters.
struct Version {
    limits: &'static [&'static str],
    usage: &'static str,
    /// Shared memory is not on these lists, which is right: it cannot be dropped.
    cached: [&'static str; 2],
    dirty: [&'static str; 2],
}

const V1: Version = Version {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
    dirty: ["total_dirty", "total_writeback"],
};

const V2: Version = Version {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached: ["active_file", "inactive_file"],
    dirty: ["file_dirty", "file_writeback"],
};

struct Group {
    folder: PathBuf,
    version: &'static Version,
}

impl Group {
    /// What the group can still take, if it has a limit.
    fn room(&self) -> Option<u64> {
        let number = |name: &str| read(&self.folder.join(name)).trim().parse::<u64>().ok();
        let limit = self.version.limits.iter().filter_map(|name| number(name)).min()?;
        let stat = read(&self.folder.join("memory.stat"));
        // Version 1 also tells of ancestors that a container cannot see.
        let limit = limit.min(field(&stat, "hierarchical_memory_limit").unwrap_or(limit));
        let sum = |keys: [&str; 2]| keys.iter().filter_map(|key| field(&stat, key)).sum::<u64>();
        let clean = sum(self.version.cached).saturating_sub(sum(self.version.dirty));
        let used = number(self.version.usage).unwrap_or(0).saturating_sub(clean);
        Some(limit.saturating_sub(used))
    }
}

/// This process's cgroups and their visible ancestors, in every hierarchy that may limit memory.
fn groups(root: &Path) -> Vec<Group> {
    let memberships = read(&root.join("proc/self/cgroup"));
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let under_mount = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mut paths = mount.split(' ').skip(3).map(|path| path.replace("\\040", " "));
        let (shown, point) = (paths.next()?, paths.next()?);
        let (version, unified) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => (&V2, true),
            ["cgroup", _, options] if has_memory(options) => (&V1, false),
            _ => return None,
        };
        let path = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (if unified { controllers.is_empty() } else { has_memory(controllers) }).then_some(path)
        })?;
        // Where the group is not below the mount, the mount is the nearest that can be seen.
        let below = Path::new(path).strip_prefix(shown).ok();
        let below = below.filter(|path| !path.components().any(|it| it == Component::ParentDir));
        let point = root.join(point.trim_start_matches('/'));
        let ancestors = below.unwrap_or(Path::new("")).ancestors();
        Some(ancestors.map(|path| Group { folder: point.join(path), version }).collect::<Vec<_>>())
    };
    read(&root.join("proc/self/mountinfo")).lines().filter_map(under_mount).flatten().collect()
}

/// A file that is missing sets no limit, like an empty one.
fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(key)).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
#[cfg(not(miri))]
mod tests {
    use super::*;

    const V2_MOUNT: &str = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw";

    /// GiB available on a host with 500 free. In `files`, a number followed by `G` is in GiB.
    fn available_gib(cgroup: &str, mounts: &str, files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let meminfo = format!("MemTotal: 1 kB\nMemAvailable:   {} kB\n", 500 << 20);
        let system = [
            ("proc/meminfo", &*meminfo),
            ("proc/self/cgroup", cgroup),
            ("proc/self/mountinfo", mounts),
        ];
        for (name, text) in system.iter().chain(files) {
            let expand = |line: &str| match line.strip_suffix('G') {
                Some(line) => {
                    let (key, gib) = line.split_at(line.rfind(' ').map_or(0, |at| at + 1));
                    format!("{key}{}\n", gib.parse::<u64>().unwrap() << 30)
                }
                None => format!("{line}\n"),
            };
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.lines().map(expand).collect::<String>()).unwrap();
        }
        available(root.path(), &groups(root.path())).unwrap() >> 30
    }

    #[test]
    fn without_a_tighter_limit_the_hosts_figure_counts() {
        assert_eq!(available_gib("", "", &[]), 500);
        assert_eq!(available_gib("0::/", V2_MOUNT, &[("cg/memory.max", "max")]), 500);
        assert_eq!(available_gib("0::/", V2_MOUNT, &[("cg/memory.max", "900G")]), 500);
    }

    #[test]
    fn the_ancestor_with_the_least_room_counts() {
        let files = [
            ("cg/pod/memory.max", "32G"),
            ("cg/pod/memory.current", "20G"),
            ("cg/pod/app/memory.max", "16G"),
            ("cg/pod/app/memory.current", "1G"),
            ("cg/pod/app/main/memory.max", "max"),
            ("cg/other/memory.max", "1G"),
        ];
        assert_eq!(available_gib("0::/pod/app/main", V2_MOUNT, &files), 12);
    }

    #[test]
    fn clean_page_cache_is_room_but_dirty_and_shared_pages_are_not() {
        let stat = "file 66G\nshmem 6G\nfile_dirty 3G\nfile_writeback 1G\n\
                    inactive_file 40G\nactive_file 20G";
        let files =
            [("cg/memory.max", "70G"), ("cg/memory.current", "70G"), ("cg/memory.stat", stat)];
        assert_eq!(available_gib("0::/", V2_MOUNT, &files), 56);
    }

    #[test]
    fn the_throttling_limit_counts_and_a_group_past_it_has_no_room() {
        let files = |used| {
            [("cg/memory.max", "max"), ("cg/memory.high", "8G"), ("cg/memory.current", used)]
        };
        assert_eq!(available_gib("0::/", V2_MOUNT, &files("3G")), 5);
        assert_eq!(available_gib("0::/", V2_MOUNT, &files("9G")), 0);
    }

    #[test]
    fn on_a_hybrid_host_memory_is_found_on_version_1() {
        let mounts = "1 0 0:1 / /cg/unified rw - cgroup2 cgroup2 rw\n\
                      2 0 0:2 / /cg/cpu rw - cgroup cgroup rw,cpu\n\
                      3 0 0:3 / /cg/memory rw - cgroup cgroup rw,memory";
        let files = [
            ("cg/memory/memory.limit_in_bytes", "9223372036854771712"),
            ("cg/memory/job/memory.limit_in_bytes", "32G"),
            ("cg/memory/job/memory.usage_in_bytes", "30G"),
            (
                "cg/memory/job/memory.stat",
                "inactive_file 1G\ntotal_inactive_file 9G\ntotal_dirty 2G",
            ),
        ];
        assert_eq!(available_gib("5:cpu:/x\n4:memory:/job\n0::/", mounts, &files), 9);
    }

    #[test]
    fn a_container_sees_its_own_group_at_the_mount_and_hidden_ancestors_too() {
        let mount = "3 0 0:3 /docker/abc /my\\040cg ro - cgroup cgroup rw,memory";
        let files = [
            ("my cg/memory.limit_in_bytes", "64G"),
            ("my cg/memory.usage_in_bytes", "2G"),
            ("my cg/memory.stat", "hierarchical_memory_limit 32G"),
        ];
        assert_eq!(available_gib("4:memory:/docker/abc", mount, &files), 30);
        assert_eq!(available_gib("0::/../moved", V2_MOUNT, &[("cg/memory.max", "7G")]), 7);
    }
}
