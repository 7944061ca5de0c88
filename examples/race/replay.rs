//! An estimate of the time of a step on more cores than this machine has.
//!
//! The plan is cut for that many threads, and its tasks are run one after another on this thread and timed. A stage then
//! takes as long as its busiest thread, and one barrier more. All that a run does outside its stages counts in full.
//!
//! The barrier is timed between two threads. Each further thread is taken to add one transfer of a cache line, as if all
//! reached the shared counter at the same moment. The estimate leaves out that cores share their memory bandwidth and
//! power, and that an operand may be in another core's cache. It also leaves out stealing, and that each core has caches
//! of its own.

use std::hint::spin_loop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rillgraph::{Executor, Program, Scope};

use crate::Result;
use crate::case::Tensors;

const THREAD_COUNTS: [usize; 4] = [2, 8, 16, 64];
const ROUNDS: usize = 7;

/// The time that a write takes to reach a thread that spins on it, and the time that a sleeping thread takes to start.
struct Latencies {
    transfer: Duration,
    wake: Duration,
}

impl Latencies {
    fn measure() -> Self {
        const TRANSFERS: usize = 200_000;
        const WAKES: usize = 200;

        let counter = AtomicUsize::new(0);
        let wait_for = |turn| std::iter::repeat_with(spin_loop).find(|()| counter.load(Acquire) == turn);
        let take_turns = |first: usize| {
            for turn in (first..TRANSFERS).step_by(2) {
                wait_for(turn);
                counter.store(turn + 1, Release);
            }
        };
        let started = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| take_turns(1));
            take_turns(0);
        });
        let transfer = started.elapsed() / TRANSFERS as u32;

        let (sender, receiver) = std::sync::mpsc::channel::<Instant>();
        let sleeper = std::thread::spawn(move || Vec::from_iter(receiver.iter().map(|sent| sent.elapsed())));
        for _ in 0..WAKES {
            std::thread::sleep(Duration::from_micros(500));
            sender.send(Instant::now()).expect("the other thread is waiting");
        }
        drop(sender);
        Self { transfer, wake: crate::median(sleeper.join().expect("the other thread does not panic")) }
    }

    /// Each thread that has tasks adds to the counter, and the last one opens the next stage.
    fn barrier(&self, busy_threads: usize) -> Duration {
        if busy_threads > 1 { self.transfer * (busy_threads as u32 + 1) } else { self.transfer }
    }
}

/// The shortest times that any round has shown for the parts of one step.
#[derive(Default)]
struct StepTimes {
    /// For each stage, the time of each thread's tasks.
    stages: Vec<Vec<Duration>>,
    outside_stages: Duration,
}

impl StepTimes {
    fn measure(executor: &mut Executor, program: &Program, batch: &Tensors) -> Result<Self> {
        let started = Instant::now();
        executor.run(program, batch, ["result"])?;
        let total = started.elapsed();
        let stages = executor.take_simulated_times()?;
        Ok(Self { outside_stages: total - stages.iter().flatten().sum(), stages })
    }

    fn keep_shorter(&mut self, other: &Self) {
        let pairs = self.stages.iter_mut().flatten().zip(other.stages.iter().flatten());
        pairs
            .chain([(&mut self.outside_stages, &other.outside_stages)])
            .for_each(|(own, other)| *own = *other.min(own));
    }

    fn replay(&self, latencies: &Latencies) -> Duration {
        let stage = |times: &Vec<Duration>| {
            let busy_threads = times.iter().filter(|time| !time.is_zero()).count();
            times.iter().max().copied().unwrap_or_default() + latencies.barrier(busy_threads)
        };
        let wake = if self.stages.is_empty() { Duration::ZERO } else { latencies.wake };
        self.outside_stages + wake + self.stages.iter().map(stage).sum::<Duration>()
    }
}

/// Prints the time of a step on one thread, and the estimate for each number of threads.
pub(crate) fn report(program: &Program, scope: &Scope, batches: &[Tensors]) -> Result<()> {
    let latencies = Latencies::measure();
    let mut executors = Vec::from_iter([1].into_iter().chain(THREAD_COUNTS).map(|n| Executor::new().simulating(n)));
    executors.iter_mut().for_each(|executor| *executor.scope_mut() = scope.clone());
    let mut totals = vec![Duration::ZERO; executors.len()];
    for batch in batches {
        let mut best = Vec::new();
        for round in 0..ROUNDS {
            for (index, executor) in executors.iter_mut().enumerate() {
                let times = StepTimes::measure(executor, program, batch)?;
                if round == 0 { best.push(times) } else { best[index].keep_shorter(&times) }
            }
        }
        totals.iter_mut().zip(&best).for_each(|(total, times)| *total += times.replay(&latencies));
    }

    let milliseconds = Vec::from_iter(totals.iter().map(|total| 1e3 * total.as_secs_f64() / batches.len() as f64));
    println!("measured: {:?} for a cache line, {:?} to wake a thread", latencies.transfer, latencies.wake);
    println!("measured: {:.2} ms on one thread", milliseconds[0]);
    for (threads, estimate) in THREAD_COUNTS.iter().zip(&milliseconds[1..]) {
        println!("estimated: {estimate:.2} ms on {threads} threads, a speed-up of {:.1}", milliseconds[0] / estimate);
    }
    Ok(())
}
