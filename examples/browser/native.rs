//! Takes the same training steps as the page, natively, and prints the same summary.

use std::time::Instant;

use rillgraph_browser::Trainer;

const STEPS: usize = 600;

fn main() -> rillgraph::Result<()> {
    let mut trainer = Trainer::new()?;
    let first_loss = trainer.step()?;
    let mut last_loss = first_loss;
    let mut times = Vec::new();
    for _ in 1..STEPS {
        let started = Instant::now();
        last_loss = trainer.step()?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    let median = times[times.len() / 2];
    println!("Step {STEPS}: the loss fell from {first_loss:.4} to {last_loss:.4}, at {median:.2} ms a step.");
    Ok(())
}
