//! How much memory this process may use, as Linux reports it.

use std::fs::read_to_string;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

/// The memory of the machine, or the limit of the process's cgroup if that is lower. Asking Linux for more would
/// succeed, and the kernel would then kill the process, so this is the default limit of a run.
pub(super) fn system_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| lowest_limit(Path::new("/")));
    *BYTES
}

/// The lowest of the machine's memory and the cgroup limits, in the file system at `root`.
fn lowest_limit(root: &Path) -> usize {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let kib = |line: &str| line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<usize>().ok();
    let machine = read("proc/meminfo").lines().find_map(kib).map(|kib| kib.saturating_mul(1024));
    let memberships = read("proc/self/cgroup");
    let mounts = read("proc/self/mountinfo");
    let cgroups = [V1, V2].into_iter().filter_map(|hierarchy| hierarchy.limit(root, &memberships, &mounts));
    cgroups.chain(machine).min().unwrap_or(isize::MAX as usize)
}

/// A tree of cgroups that can limit memory. A machine may have both versions.
struct Hierarchy {
    file_system: &'static str,
    /// Its name in lists of controllers. Version 2 has one tree for all controllers, and an empty list.
    controller: &'static str,
    usual_mount_point: &'static str,
    limit_file: &'static str,
}

const V1: Hierarchy = Hierarchy {
    file_system: "cgroup",
    controller: "memory",
    usual_mount_point: "sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
};
const V2: Hierarchy =
    Hierarchy { file_system: "cgroup2", controller: "", usual_mount_point: "sys/fs/cgroup", limit_file: "memory.max" };

/// Where a part of a hierarchy appears in the file system.
struct Mount {
    /// The cgroup at the top of that part. In a container it is often the container's own.
    top: PathBuf,
    /// Relative to the root of the file system.
    point: PathBuf,
}

impl Hierarchy {
    /// The lowest limit of the process's own cgroup and of its ancestors, all of which apply to it.
    fn limit(&self, root: &Path, memberships: &str, mounts: &str) -> Option<usize> {
        let own = Path::new(memberships.lines().find_map(|line| self.cgroup(line)).unwrap_or("/"));
        let mut mounts: Vec<_> = mounts.lines().filter_map(|line| self.mount(line)).collect();
        if mounts.is_empty() {
            mounts.push(Mount { top: "/".into(), point: self.usual_mount_point.into() });
        }
        let lowest_in = |mount: &Mount| {
            // A cgroup outside the process's cgroup namespace has `..` in its path, and cannot be seen.
            let is_visible = |path: &&Path| path.components().all(|part| part != Component::ParentDir);
            let below_top = own.strip_prefix(&mount.top).ok().filter(is_visible)?;
            let files = below_top.ancestors().map(|cgroup| root.join(&mount.point).join(cgroup).join(self.limit_file));
            files.filter_map(|file| read_to_string(file).ok()?.trim().parse::<usize>().ok()).min()
        };
        mounts.iter().filter_map(lowest_in).min()
    }

    fn is_among(&self, controllers: &str) -> bool {
        controllers.split(',').any(|name| name == self.controller)
    }

    /// The path in a line of `/proc/self/cgroup`, such as `4:memory:/slurm/job_7`, if it is of this hierarchy.
    fn cgroup<'a>(&self, line: &'a str) -> Option<&'a str> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        self.is_among(controllers).then_some(path)
    }

    /// The mount in a line of `/proc/self/mountinfo`, if it is of this hierarchy.
    fn mount(&self, line: &str) -> Option<Mount> {
        let (place, source) = line.split_once(" - ")?;
        let mut source = source.split(' ');
        let file_system = source.next()?;
        let options = source.nth(1)?;
        if file_system != self.file_system || !(self.controller.is_empty() || self.is_among(options)) {
            return None;
        }
        let mut paths = place.split(' ').skip(3).map(|path| path.replace("\\040", " ").replace("\\134", "\\"));
        Some(Mount { top: paths.next()?.into(), point: paths.next()?.trim_start_matches('/').into() })
    }
}

#[cfg(test)]
mod tests {
    /// The limit on a machine of 4,096 bytes that has these other files.
    fn limit(files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:   4 kB\nMemFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        super::lowest_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_of_the_own_cgroup_and_its_ancestors_counts() {
        let under_systemd = |slice, service| {
            limit(&[
                ("proc/self/cgroup", "0::/work.slice/train.service\n"),
                ("proc/self/mountinfo", "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"),
                ("sys/fs/cgroup/work.slice/memory.max", slice),
                ("sys/fs/cgroup/work.slice/train.service/memory.max", service),
                ("sys/fs/cgroup/work.slice/other.service/memory.max", "1\n"),
            ])
        };
        assert_eq!(under_systemd("max\n", "100\n"), 100);
        assert_eq!(under_systemd("50\n", "100\n"), 50);
        assert_eq!(under_systemd("5000\n", "max\n"), 4096);
    }

    #[test]
    fn version_1_is_found_wherever_it_is_mounted() {
        let mounts =
            "1 0 0:1 / /cg/cpu rw - cgroup cgroup rw,cpu\n2 0 0:2 / /cg/my\\040mem rw - cgroup cgroup rw,memory\n";
        let files = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/\n"),
            ("proc/self/mountinfo", mounts),
            ("cg/my mem/slurm/job_7/memory.limit_in_bytes", "300\n"),
            ("cg/my mem/slurm/job_7/step_0/memory.limit_in_bytes", "9223372036854771712\n"),
            ("cg/my mem/other/memory.limit_in_bytes", "1\n"),
        ];
        assert_eq!(limit(&files), 300);
    }

    #[test]
    fn a_container_sees_its_own_cgroup_at_the_mount_point() {
        let files = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n"),
            ("proc/self/mountinfo", "2 0 0:2 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "200\n"),
        ];
        assert_eq!(limit(&files), 200);
        assert_eq!(limit(&[("sys/fs/cgroup/memory.max", "100\n")]), 100);
        assert_eq!(limit(&[]), 4096);
    }
}
