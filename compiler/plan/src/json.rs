//! The plan as JSON. Scripts rely on format 1: fields may be added, but none is renamed or removed.

use serde_json::{Map, Value, json};

use crate::{Arena, Axis, BufferId, Encoding, Form, Kernel, LaunchSummary, Place, Plan, Port, Sizes, Step};

fn strings(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

impl Plan {
    /// `launches` has a list for each step.
    pub fn to_json(&self, sizes: &Sizes, launches: &[Vec<LaunchSummary>]) -> Value {
        let arena = Arena::new(self, sizes);
        let port = |port: &Port| {
            let shape: Vec<i64> = port.shape.iter().map(|extent| extent.eval(sizes)).collect();
            json!({"name": port.name.to_string(), "dtype": self.buffers[port.buffer].dtype.name(), "shape": shape})
        };
        let buffers = self.buffers.iter().enumerate().map(|(id, buffer)| {
            let place = match buffer.place {
                Place::Input(_) => "input",
                Place::Output(_) => "output",
                Place::Arena => "arena",
                Place::Weight(_) => "weight",
            };
            let mut entry = json!({
                "label": self.label(id),
                "name": buffer.name.to_string(),
                "place": place,
                "dtype": buffer.dtype.name(),
                "bytes": buffer.packed_bytes(sizes),
            });
            if let Some(encoded) = buffer.encoded() {
                let Encoding { bits, block, may_round } = encoded.encoding;
                entry["encoding"] = json!({"bits": bits, "block": block, "may_round": may_round});
            }
            if place == "arena" {
                entry["offset"] = arena.ranges[id].start.into();
            }
            entry
        });
        let steps = self.steps.iter().zip(self.kinds()).enumerate().map(|(position, (step, kind))| {
            self.step_json(step, kind, sizes, launches.get(position).map_or(&[], Vec::as_slice))
        });
        json!({
            "format": 1,
            "target": self.target.to_string(),
            "arena_bytes": arena.bytes,
            "dims": sizes.iter().map(|(name, size)| (name.to_string(), size.into())).collect::<Map<_, _>>(),
            "guards": strings(&self.guards),
            "inputs": self.inputs.iter().map(port).collect::<Vec<_>>(),
            "outputs": self.outputs.iter().map(port).collect::<Vec<_>>(),
            "steps": steps.collect::<Vec<_>>(),
            "buffers": buffers.collect::<Vec<_>>(),
        })
    }

    fn step_json(&self, step: &Step, kind: &str, sizes: &Sizes, launches: &[LaunchSummary]) -> Value {
        let size = |role: &[Axis]| Value::from(step.extent(role).eval(sizes));
        let labels =
            |buffers: Vec<BufferId>| buffers.into_iter().map(|id| self.label(id)).collect::<Vec<_>>();
        let mut entry = json!({
            "kind": kind,
            "kernel": LaunchSummary::main(launches).map_or("none", |launch| launch.name),
            "flops": step.flops(sizes),
            "bytes": step.bytes(self, sizes),
        });
        let roles = match &step.kernel {
            Kernel::Matmul(kernel) if kernel.form == Form::PerHead => {
                vec![
                    ("m", &kernel.rows[..]),
                    ("heads", &kernel.batch),
                    ("a", &kernel.depth),
                    ("b", &kernel.columns),
                ]
            }
            _ => step.roles(),
        };
        roles.into_iter().for_each(|(role, axes)| entry[role] = size(axes));
        step.math().into_iter().for_each(|math| entry["precision"] = math.name().into());
        entry["reads"] = labels(step.reads()).into();
        entry["writes"] = labels(step.writes()).into();
        entry["sources"] = strings(&step.sources).into();
        entry["code"] = self.code(step).into();
        entry["launches"] = launches.iter().map(launch_json).collect();
        entry
    }
}

fn launch_json(LaunchSummary { name, reason, floor_us, blocks, .. }: &LaunchSummary) -> Value {
    let mut entry = json!({"name": name, "reason": reason, "floor_us": floor_us});
    blocks.iter().for_each(|&blocks| entry["blocks"] = blocks.into());
    entry
}
