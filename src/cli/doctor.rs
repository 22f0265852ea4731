//! `doctor`.

use einfuse_cuda::{Device, Survey};
use einfuse_runtime::Backend;
use serde_json::{Value, json};

use super::Report;
use super::arguments::{DoctorArguments, Format};
use super::self_test::{self, Outcome};
use super::terminal::table;
use crate::Result;

pub fn doctor(arguments: &DoctorArguments) -> Result<Report> {
    let survey = einfuse_cuda::survey();
    let cpu = einfuse_cpu::Engine::new(arguments.machine.threads.map_or(0, usize::from)).name();
    let tested = if arguments.self_test { Some(self_test::run(&arguments.machine)?) } else { None };

    let outcomes = tested.iter().flat_map(|(_, outcomes)| outcomes);
    let failures = outcomes.filter_map(|Outcome { case, precision, fault }| {
        fault.as_ref().map(|fault| format!("{case}, in {precision}: {fault}"))
    });
    let failures = failures.collect();
    let results = match arguments.format {
        Format::Text => {
            let tests = tested.map(|(device, outcomes)| self_test::to_text(&device, &outcomes));
            to_text(&cpu, &survey) + "\n" + &tests.unwrap_or_default()
        }
        Format::Json => {
            let mut results = to_json(&cpu, &survey);
            if let Some((device, outcomes)) = tested {
                let checks = outcomes.iter().map(|Outcome { case, precision, fault }| {
                    json!({"case": case, "precision": precision, "passed": fault.is_none(), "fault": fault})
                });
                results["self_test"] = json!({"device": device, "checks": checks.collect::<Vec<_>>()});
            }
            format!("{results:#}")
        }
    };
    Ok(Report { results, failures })
}

fn to_text(cpu: &str, survey: &Survey) -> String {
    let mut rows = vec![("einfuse".into(), env!("CARGO_PKG_VERSION").into()), ("cpu".into(), cpu.into())];
    match &survey.devices {
        Ok(devices) if !devices.is_empty() => rows.extend(devices.iter().map(|device| {
            let Device { ordinal, name, capability, multiprocessors, memory_bytes, .. } = device;
            let memory = *memory_bytes as f64 / f64::from(1 << 30);
            let age = if *capability < 80 { "; too old, since the kernels need sm_80" } else { "" };
            let text =
                format!("{name}, sm_{capability}, {multiprocessors} multiprocessors, {memory:.1} GiB{age}");
            (format!("cuda:{ordinal}"), text)
        })),
        // The driver's own line says why it is missing.
        Err(error) if survey.libraries.first().is_some_and(|driver| driver.1.is_ok()) => {
            rows.push(("cuda".into(), error.to_string()));
        }
        _ => rows.push(("cuda".into(), "no GPU was found, so models run on the CPU".into())),
    }
    for (name, found) in &survey.libraries {
        match found {
            Ok(found) => {
                rows.push((name.to_string(), format!("{}, from {}", found.version, found.path.display())))
            }
            Err(einfuse_cuda::Error::Missing { cause, remedy, .. }) => {
                rows.extend([
                    (name.to_string(), format!("missing: {cause}")),
                    (String::new(), remedy.clone()),
                ]);
            }
            Err(error) => rows.push((name.to_string(), error.to_string())),
        }
    }
    let no_cache = || "none; set EINFUSE_CACHE_DIR to keep compiled kernels".into();
    rows.push((
        "kernel cache".into(),
        survey.cache.as_ref().map_or_else(no_cache, |path| path.display().to_string()),
    ));
    table(rows.into_iter().map(|(label, text)| vec![label, text]), &[])
}

fn to_json(cpu: &str, survey: &Survey) -> Value {
    let devices = survey.devices.iter().flatten().map(|device| {
        json!({
            "device": format!("cuda:{}", device.ordinal),
            "name": device.name,
            "target": format!("sm_{}", device.capability),
            "multiprocessors": device.multiprocessors,
            "memory_bytes": device.memory_bytes,
        })
    });
    let libraries = survey.libraries.iter().map(|(name, found)| match found {
        Ok(found) => json!({"name": name, "found": true, "version": found.version, "path": found.path.to_string_lossy()}),
        Err(error) => json!({"name": name, "found": false, "error": error.to_string()}),
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "cpu": cpu,
        "devices": devices.collect::<Vec<_>>(),
        "libraries": libraries.collect::<Vec<_>>(),
        "cache": survey.cache.as_ref().map(|path| path.to_string_lossy()),
    })
}
