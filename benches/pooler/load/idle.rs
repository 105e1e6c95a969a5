//! Memory for each idle client: the pooler's growth from a first crowd, which pays the fixed costs, to a large one.

use anyhow::Result;

use super::looping::Crowd;
use super::{Run, WARM_UP};
use crate::meter::memory_kib;
use crate::sample::Sample;

pub async fn run(run: &Run<'_>, clients: usize) -> Result<Sample> {
    let settled = async |clients| {
        let crowd = Crowd::connect(run, clients).await?;
        tokio::time::sleep(WARM_UP).await;
        anyhow::Ok((crowd, memory_kib(run.pooler)))
    };
    let (_first, before) = settled(200).await?;
    let (_rest, after) = settled(clients).await?;
    let each = after.zip(before).map(|(after, before)| (after - before) / clients as f64);
    Ok(Sample { memory_kib: each, note: after.map(|kib| (kib, "KiB in all")), ..Sample::default() })
}
