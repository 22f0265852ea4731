//! How much memory this process could ever have.
//!
//! Linux grants allocations beyond a container's limit, and kills the process when it comes to use them.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The bytes of the machine's memory, or of its container's if that is less, and of its swap.
pub fn host_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| under(Path::new("/")));
    *BYTES
}

fn under(root: &Path) -> usize {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let (machine, groups) = (read(Path::new("proc/meminfo")), read(Path::new("proc/self/cgroup")));
    let field = |name: &str| {
        let kibibytes = machine.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
        kibibytes.trim().parse::<usize>().ok()?.checked_mul(1024)
    };
    let mut least = field("MemTotal:").unwrap_or(usize::MAX);
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        // Every group above this one limits it too.
        let limits = Path::new(group).ancestors().map(|group| read(&Path::new(mount).join(group).join(file)));
        least = limits.filter_map(|limit| limit.trim().parse().ok()).fold(least, usize::min);
    }
    least.saturating_add(field("SwapTotal:").unwrap_or(0)).min(isize::MAX as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_holds() {
        let root = tempfile::tempdir().unwrap();
        let after = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
            under(root.path())
        };
        assert_eq!(after("proc/self/cgroup", "4:memory:/old\n0::/pod/app\n"), isize::MAX as usize);
        assert_eq!(after("proc/meminfo", "MemTotal:   100 kB\nSwapTotal:  1 kB\n"), 101 * 1024);
        assert_eq!(after("sys/fs/cgroup/pod/app/memory.max", "max\n"), 101 * 1024);
        assert_eq!(after("sys/fs/cgroup/pod/memory.max", "5000\n"), 6024);
        assert_eq!(after("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"), 4024);
    }
}
