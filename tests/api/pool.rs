//! The memory pool under varying lengths, and the limit that it takes from the machine.

#[path = "../../src/device/memory/limit.rs"]
mod limit;

use std::fs;

use ottava::models::{Architecture, Logits, Model, ModelOptions, Tokens};

use crate::common::*;
use crate::models::ids;

const MAX_RESERVED_OVER_PEAK: f64 = 1.3;

/// A language model in training. With a large vocabulary, its logits are most of the memory.
pub struct Run {
    device: Device,
    model: Model,
    autocast: Autocast,
    optimizer: AdamW,
}

impl Run {
    pub fn new(device: &Device, vocabulary_size: usize, hidden_size: usize, recipe: Option<Recipe>) -> Result<Self> {
        let mut architecture = Architecture::default();
        architecture.vocabulary_size = vocabulary_size;
        architecture.hidden_size = hidden_size;
        architecture.max_positions = 512;
        architecture.layers = 1;
        architecture.heads = 1;
        let model = Model::new(architecture, device, &ModelOptions::default())?;
        let optimizer = AdamW::new([ParameterGroup::new(&model)])?.clipping(1.0)?;
        Ok(Self { device: device.clone(), model, autocast: Autocast::new(device, recipe)?, optimizer })
    }

    /// One update. It returns the gradients' norm.
    fn update(&mut self, length: u32) -> Result<Tensor> {
        self.autocast.step(&self.model, |cx| self.model.learn(cx, &Tokens::new([ids(length)])))?;
        self.optimizer.step(1e-3)
    }

    /// [`Self::update`], after which the pool must be within its bound.
    pub fn step(&mut self, length: u32) -> Result<Tensor> {
        let norm = self.update(length)?;
        assert_follows_peak(&self.device);
        Ok(norm)
    }
}

#[track_caller]
pub fn assert_follows_peak(device: &Device) {
    let memory = device.memory();
    assert!(memory.reserved as f64 <= MAX_RESERVED_OVER_PEAK * memory.peak as f64, "{memory:?}");
}

#[test]
fn over_300_steps_of_random_lengths_the_pool_follows_the_peak() -> Result<()> {
    for (vocabulary_size, hidden_size, recipe) in [(2000, 8, None), (64, 32, Some(delayed()))] {
        // The sizes of the kernels' scratch memory depend on the instruction set.
        for device in every_cpu() {
            let mut run = Run::new(&device, vocabulary_size, hidden_size, recipe)?;
            let mut rng = Rng::with_seed(0);
            // A small tensor that is kept from each step must not hold on to that step's memory.
            let _norms = (0..300).map(|_| run.step(rng.u32(4..=128))).collect::<Result<Vec<_>>>()?;
        }
    }
    Ok(())
}

#[test]
fn a_much_smaller_tensor_does_not_keep_a_large_segment_from_being_released() {
    let device = cpu();
    let _parameters = full(&device, &[100_000], 0.0);
    drop(full(&device, &[100_000], 0.0));
    let _activation = full(&device, &[40_000], 0.0);
    let _logits = full(&device, &[100_000], 0.0);
    assert_follows_peak(&device);
}

#[test]
fn the_pool_holds_the_same_in_every_run() {
    let reserved_after_each_step = |seed| {
        let mut run = Run::new(&cpu(), 64, 32, Some(delayed())).unwrap();
        let mut rng = Rng::with_seed(seed);
        let mut norms = Vec::new();
        let mut reserved = Vec::new();
        for _ in 0..150 {
            norms.push(run.update(rng.u32(4..=128)).unwrap());
            reserved.push(run.device.memory().reserved);
        }
        reserved
    };
    for seed in 0..6 {
        assert_eq!(reserved_after_each_step(seed), reserved_after_each_step(seed), "seed {seed}");
    }
}

#[test]
fn growing_lengths_stay_within_the_bound_and_a_repeated_one_then_takes_nothing_from_the_system() -> Result<()> {
    for recipe in every_recipe() {
        let device = cpu();
        let mut run = Run::new(&device, 1000, 16, recipe)?;
        for length in (4..128).step_by(3) {
            run.step(length)?;
        }
        for length in [128, 7, 70] {
            let allocations = [(); 6].map(|()| run.step(length).map(|_| device.memory().system_allocations).unwrap());
            assert_eq!(allocations[2], allocations[5], "{recipe:?} {length}");
        }
    }
    Ok(())
}

#[test]
fn sequences_that_come_and_go_in_a_kv_cache_stay_within_the_bound() -> Result<()> {
    let Run { device, model, .. } = Run::new(&cpu(), 64, 32, None)?;
    let cx = Context::inference(&device, None)?;
    let mut cache = model.cache()?;
    let mut rng = Rng::with_seed(0);
    for id in 0..300 {
        cache.add(id)?;
        model.extend(&cx, &mut cache, &[(id, &ids(rng.u32(1..200)))], Logits::Last)?;
        let decoded: Vec<_> = cache.ids().map(|id| (id, &[1][..])).collect();
        model.extend(&cx, &mut cache, &decoded, Logits::Last)?;
        if decoded.len() > 6 {
            cache.free(decoded[rng.usize(..decoded.len())].0)?;
        }
        assert_follows_peak(&device);
    }
    Ok(())
}

#[test]
fn blocks_never_overlap_and_all_memory_comes_back() {
    let device = cpu();
    let mut rng = Rng::with_seed(0);
    let mut live: Vec<(Tensor, f32)> = Vec::new();
    for value in 0..5000 {
        let max_length = 1 << rng.u32(1..16);
        live.push((full(&device, &[rng.usize(..max_length)], value as f32), value as f32));
        while live.len() > rng.usize(..200) {
            let (tensor, value) = live.swap_remove(rng.usize(..live.len()));
            assert!(tensor.to_bytes().unwrap() == value.to_ne_bytes().repeat(tensor.shape()[0]));
        }
    }
    drop(live);
    device.release_cached_memory();
    assert_eq!([device.memory().in_use, device.memory().reserved], [0, 0]);
}

#[cfg(target_os = "linux")]
#[test]
fn resident_memory_follows_the_pool() {
    // What the test itself, its threads' stacks and the heap's bookkeeping may take.
    const OTHER_BYTES: f64 = 1e6;
    let resident_bytes = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        1024.0 * kibibytes.unwrap().parse::<f64>().unwrap()
    };
    in_own_process(|| {
        let before = resident_bytes();
        // The small model comes first, since what the heap keeps of a larger one would count against it.
        for vocabulary_size in [200, 8000] {
            let device = cpu();
            let mut run = Run::new(&device, vocabulary_size, 16, None).unwrap();
            let mut rng = Rng::with_seed(0);
            for length in (4..256).step_by(8).chain(std::iter::repeat_with(|| rng.u32(4..256)).take(40)) {
                run.step(length).unwrap();
                let bound = MAX_RESERVED_OVER_PEAK * device.memory().peak as f64 + OTHER_BYTES;
                let resident = resident_bytes() - before;
                assert!(resident <= bound, "{resident} bytes are resident: {:?}", device.memory());
            }
        }
    });
}

/// The limit on a machine with these files, and with 1,000 KiB available.
fn limit_with(files: &[(&str, &str)]) -> usize {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files.iter().chain(&[("proc/meminfo", "MemAvailable: 900 kB\nSwapFree: 100 kB\n")]) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    limit::available_bytes(root.path())
}

#[test]
fn the_limit_is_the_least_along_the_processs_cgroups_v2() {
    let slurm = |job_limit, task_limit| {
        limit_with(&[
            ("proc/self/cgroup", "0::/slurm/job_7/step_0/task_0\n"),
            ("proc/self/mountinfo", "30 24 0:26 / /run/my\\040cgroups rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"),
            ("run/my cgroups/slurm/job_7/memory.max", job_limit),
            ("run/my cgroups/slurm/job_7/step_0/task_0/memory.max", task_limit),
            ("run/my cgroups/slurm/job_8/memory.max", "1\n"),
        ])
    };
    assert_eq!([slurm("5000\n", "max\n"), slurm("5000\n", "4000\n"), slurm("max\n", "")], [5000, 4000, 1_024_000]);

    // A container has its own cgroup as the root, and a sandbox may say nothing of either.
    assert_eq!(limit_with(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "3000\n")]), 3000);
    assert_eq!(limit_with(&[("sys/fs/cgroup/memory.max", "3000\n")]), 3000);
}

#[test]
fn the_limit_is_the_least_along_the_processs_cgroups_v1() {
    const UNLIMITED: &str = "9223372036854771712\n";
    let systemd = [
        ("proc/self/cgroup", "5:cpu:/other\n4:hugetlb,memory:/user.slice/run.scope\n0::/other\n"),
        ("proc/self/mountinfo", "40 36 0:36 / /cgroup/both rw - cgroup cgroup rw,hugetlb,memory\n"),
        ("cgroup/both/memory.limit_in_bytes", UNLIMITED),
        ("cgroup/both/other/memory.limit_in_bytes", "1\n"),
        ("cgroup/both/user.slice/memory.limit_in_bytes", "6000\n"),
        ("cgroup/both/user.slice/run.scope/memory.limit_in_bytes", UNLIMITED),
    ];
    assert_eq!(limit_with(&systemd), 6000);

    // Docker mounts only the container's part of the hierarchy.
    let docker = |inner_limit| {
        limit_with(&[
            ("proc/self/cgroup", "4:memory:/docker/a\\x2db/inner\n"),
            ("proc/self/mountinfo", "9 8 0:3 /docker/a\\134x2db /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"),
            ("sys/fs/cgroup/memory/memory.stat", "cache 1\nhierarchical_memory_limit 7000\n"),
            ("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", inner_limit),
        ])
    };
    assert_eq!([docker("2000\n"), docker(UNLIMITED)], [2000, 7000]);
}
