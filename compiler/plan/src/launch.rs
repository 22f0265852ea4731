//! What every back end tells of its schedule.

use std::fmt;

/// One kernel or library call of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct LaunchSummary {
    /// A kernel or a library, such as `flash_attention` or `cublaslt`.
    pub name: &'static str,
    /// Why it was chosen.
    pub reason: String,
    /// [`Hardware::floor_us`](crate::Hardware::floor_us) of its work. It is not a measurement.
    pub floor_us: f64,
    /// For a kernel of ours: its blocks on a GPU, or its tasks on the CPU.
    pub blocks: Option<i64>,
}

impl LaunchSummary {
    /// The launch that a step is named after: a library's call, or else the kernel with the highest floor. A step has
    /// none if another step's launch does its work.
    pub fn main(launches: &[Self]) -> Option<&Self> {
        let call = launches.iter().find(|launch| launch.blocks.is_none());
        call.or_else(|| launches.iter().max_by(|a, b| a.floor_us.total_cmp(&b.floor_us)))
    }

    /// The sum of the floors, in words.
    pub fn total<'a>(launches: impl IntoIterator<Item = &'a Self>) -> String {
        let (count, floor) =
            launches.into_iter().fold((0, 0.0), |(n, us), launch| (n + 1, us + launch.floor_us));
        format!("floor {floor:.1} µs in {count} launch{}", if count == 1 { "" } else { "es" })
    }

    /// What to say wherever floors are shown.
    pub const CAVEAT: &str = "estimated from peak rates, not a measurement";
}

/// All but the reason.
impl fmt::Display for LaunchSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let blocks = self.blocks.map(|count| format!(", {count} block{}", plural(count))).unwrap_or_default();
        write!(f, "{}{blocks}, floor {:.1} µs", self.name, self.floor_us)
    }
}
