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
    /// Whether it only packs an operand or finishes a result.
    pub is_helper: bool,
}

impl LaunchSummary {
    /// The launch that a step is named after. A step has none if the next step's launch does its work.
    pub fn main(launches: &[Self]) -> Option<&Self> {
        launches.iter().rfind(|launch| !launch.is_helper)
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

/// The line leaves out the reason for the launch.
impl fmt::Display for LaunchSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let blocks = self.blocks.map(|count| format!(", {count} block{}", plural(count))).unwrap_or_default();
        write!(f, "{}{blocks}, floor {:.1} µs", self.name, self.floor_us)
    }
}
