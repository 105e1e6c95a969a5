//! Random scripts for several clients, played through a small pool and directly. The transcripts must be the same.
//!
//! `SEEDS=100..600 cargo test differential -- --nocapture` plays more of them.

mod script;
mod statements;
mod world;

use std::time::{Duration, Instant};

use script::{Script, Step};
use world::Stage;

use crate::support::DEADLINE;

const SHRINKING_TIME: Duration = Duration::from_secs(10);
/// While shrinking, a wrong guess that the pooler hangs only makes the script less useful.
const SHRINKING_PATIENCE: Duration = Duration::from_secs(1);

#[test]
fn random_sessions_get_the_same_replies_as_from_postgresql() {
    play_seeds("0..12", Script::generate);
}

#[test]
fn batched_reads_get_the_same_replies_as_from_postgresql() {
    play_seeds("0..6", Script::generate_batched);
}

fn play_seeds(default: &str, generate: fn(u64) -> Script) {
    let range = std::env::var("SEEDS").unwrap_or(default.into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range, such as 0..100");
    let stage = Stage::new();
    let fails = |seed: &u64| {
        let script = generate(*seed);
        let Err(difference) = stage.play(&script, DEADLINE) else { return false };
        let (script, difference) = shrink(&stage, script, difference);
        eprintln!("seed {seed}: {script}{}\n", difference.report);
        true
    };
    let failed: Vec<_> = (first.parse().unwrap()..end.parse().unwrap()).filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Drops steps, and then single messages, for as long as the script still fails.
fn shrink(stage: &Stage, mut script: Script, mut difference: world::Difference) -> (Script, world::Difference) {
    let start = Instant::now();
    script.steps.truncate(difference.step + 1);
    let mut attempt = |script: &mut Script, edit: &dyn Fn(&mut Vec<Step>)| {
        let mut shorter = script.clone();
        edit(&mut shorter.steps);
        if start.elapsed() < SHRINKING_TIME
            && let Err(found) = stage.play(&shorter, SHRINKING_PATIENCE)
        {
            (*script, difference) = (shorter, found);
        }
    };
    for client in 0..script::CLIENTS {
        attempt(&mut script, &|steps| steps.retain(|step| step.client != client));
    }
    for size in [32, 8, 3, 1] {
        for at in (0..script.steps.len()).step_by(size).rev() {
            attempt(&mut script, &|steps| _ = steps.drain(at..steps.len().min(at + size)));
        }
    }
    for at in 0..script.steps.len() {
        for part in (0..script.steps[at].parts.len()).rev() {
            attempt(&mut script, &|steps| _ = steps[at].parts.remove(part));
        }
    }
    (script, difference)
}
