//! How much memory the machine and the process's control groups (cgroups) can back.
//!
//! Linux grants more memory than it has and kills the process later, so the pool must know when to refuse.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The two versions of cgroups, which one machine may mount side by side.
#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

/// A mounted hierarchy of cgroups that can limit memory.
struct Mount {
    version: Version,
    /// The cgroup that is mounted. In a container it need not be the hierarchy's root.
    cgroup: PathBuf,
    mount_point: PathBuf,
}

/// The least of the machine's available memory and of the cgroups' limits, or `isize::MAX` if none is known.
/// `root` is the folder that holds `proc` and `sys`.
pub fn available_bytes(root: &Path) -> usize {
    cgroup_limits(root).into_iter().chain(machine_available_bytes(root)).min().unwrap_or(isize::MAX as usize)
}

/// The available memory and the free swap.
fn machine_available_bytes(root: &Path) -> Option<usize> {
    let meminfo = read_to_string(root.join("proc/meminfo")).ok()?;
    let kibibytes = number_after(&meminfo, "MemAvailable:")? + number_after(&meminfo, "SwapFree:").unwrap_or(0);
    Some(kibibytes.saturating_mul(1024))
}

/// The limits of the process's cgroups and of their ancestors. Slurm and systemd set them above the process's own.
fn cgroup_limits(root: &Path) -> Vec<usize> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mountinfo = read_to_string(root.join("proc/self/mountinfo")).unwrap_or_default();

    let mut limits = Vec::new();
    for mount in mountinfo.lines().filter_map(Mount::parse).chain(Mount::conventional()) {
        let own_cgroup = own_cgroup(&memberships, mount.version).unwrap_or(Path::new("/"));
        let Ok(below_mount) = own_cgroup.strip_prefix(&mount.cgroup) else { continue };
        for cgroup in below_mount.ancestors() {
            limits.extend(limits_in(&root.join(&mount.mount_point).join(cgroup), mount.version));
        }
    }
    limits
}

/// Finds the cgroup that limits memory in `/proc/self/cgroup`, whose lines are `id:controllers:path`.
fn own_cgroup(memberships: &str, version: Version) -> Option<&Path> {
    memberships.lines().find_map(|line| {
        let (_id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let limits_memory = match version {
            Version::V1 => lists_memory(controllers),
            Version::V2 => controllers.is_empty(),
        };
        limits_memory.then_some(Path::new(path))
    })
}

/// The limits that one cgroup's `folder` states.
fn limits_in(folder: &Path, version: Version) -> impl Iterator<Item = usize> + use<> {
    let read = |file, key| number_after(&read_to_string(folder.join(file)).ok()?, key);
    let limits = match version {
        // The second covers the ancestors that a container cannot see.
        Version::V1 => [read("memory.limit_in_bytes", ""), read("memory.stat", "hierarchical_memory_limit ")],
        // Without a limit it holds `max`, which is no number.
        Version::V2 => [read("memory.max", ""), None],
    };
    limits.into_iter().flatten()
}

impl Mount {
    /// Reads a line of `/proc/self/mountinfo`: `id parent device root mount_point .. - type source options`.
    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let version = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Version::V2,
            ["cgroup", _source, options] if lists_memory(options) => Version::V1,
            _ => return None,
        };
        let [_id, _parent, _device, cgroup, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self::new(version, cgroup, mount_point))
    }

    /// Where the hierarchies usually are, for a sandbox that does not list its mounts.
    fn conventional() -> [Self; 2] {
        [Self::new(Version::V2, "/", "/sys/fs/cgroup"), Self::new(Version::V1, "/", "/sys/fs/cgroup/memory")]
    }

    fn new(version: Version, cgroup: &str, mount_point: &str) -> Self {
        // The kernel writes spaces and backslashes in octal, and systemd's names have the latter.
        let unescape = |path: &str| PathBuf::from(path.replace("\\040", " ").replace("\\134", "\\"));
        Self { version, cgroup: unescape(cgroup), mount_point: unescape(mount_point.trim_start_matches('/')) }
    }
}

fn lists_memory(controllers: &str) -> bool {
    controllers.split(',').any(|controller| controller == "memory")
}

/// The number that follows `key` at the start of a line.
fn number_after(text: &str, key: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}
