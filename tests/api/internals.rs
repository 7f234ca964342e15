//! Details that no layer's results would show. The library has no unit tests, which would compile it a second time, so
//! these go through the public API where they can, and otherwise include a source file that stands alone.

#[allow(unsafe_code)]
#[path = "../../src/device/thread_pool.rs"]
mod thread_pool;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use ottava::comm::Launcher;

use thread_pool::{ThreadPool, YIELD_UNTIL};

#[test]
fn the_master_is_the_first_host_of_a_slurm_node_list() {
    let cases = [
        ("n[01-04,07],m", "n01"),
        ("gpu-a,gpu-b", "gpu-a"),
        ("rack[1-2]-n[3,5]", "rack1-n3"),
        ("solo", "solo"),
        ("n[9", "n9"),
    ];
    for (node_list, first_host) in cases {
        let launcher_with = |name, value| {
            let variables = HashMap::from([("SLURM_PROCID", "0"), ("SLURM_NTASKS", "2"), (name, value)]);
            Launcher::from_variables(|name| variables.get(name).map(ToString::to_string)).unwrap().unwrap()
        };
        assert_eq!(launcher_with("SLURM_STEP_NODELIST", node_list), launcher_with("MASTER_ADDR", first_host));
        assert_ne!(launcher_with("SLURM_STEP_NODELIST", node_list), launcher_with("MASTER_ADDR", "another"));
    }
}

#[test]
fn pool_threads_get_distinct_indices_and_a_workers_panic_reaches_the_caller() {
    const THREADS: usize = 3;
    const PANICKING_ROUND: u32 = 7;
    let pool = ThreadPool::new(THREADS).unwrap();
    // It keeps the caller in the job until every worker has joined.
    let barrier = Barrier::new(THREADS);
    for round in 0..50 {
        let calls_per_index: [AtomicUsize; THREADS] = Default::default();
        let job = |thread_index: usize| {
            calls_per_index[thread_index].fetch_add(1, Ordering::Relaxed);
            barrier.wait();
            assert!(round != PANICKING_ROUND || thread_index != 2, "planted");
        };
        let result = catch_unwind(AssertUnwindSafe(|| pool.run(THREADS, &job)));
        assert_eq!(calls_per_index.map(AtomicUsize::into_inner), [1; THREADS]);
        assert_eq!(result.is_err(), round == PANICKING_ROUND);

        // So the next job finds the workers spinning in some rounds, and asleep in others.
        std::thread::sleep(YIELD_UNTIL * (round % 3));
    }
}
