//! Sampled mixes of all methods, on up to eight ranks.

use super::*;

/// A layout of at most `max_ranks` for [`Job::small`].
pub fn sample_layout(rng: &mut Rng, max_ranks: usize) -> Layout {
    loop {
        let data = rng.usize(1..=4);
        let tensor = rng.choice([1, 1, 2, 4]).unwrap();
        let context = rng.choice([1, 1, 2, 3]).unwrap();
        let divides_heads = 2 % (tensor * context) == 0;
        let layout = Layout {
            pipeline: rng.usize(1..=3),
            data,
            context,
            tensor,
            parallelism: Parallelism::sequence_if(rng.bool()),
            exchange: if divides_heads && rng.bool() { ContextExchange::AllToAll } else { ContextExchange::Ring },
            level: rng.choice([ShardLevel::Nothing, LEVELS[0], LEVELS[1], LEVELS[2], LEVELS[2]]).unwrap(),
            shard_within: (data == 4 && rng.bool()).then_some(2),
            schedule: rng.choice(SCHEDULES).unwrap(),
            offloads_optimizer: rng.bool(),
            offloads_parameters: rng.bool(),
            offloads_activations: rng.bool(),
            recompute: rng.choice([Recompute::Nothing, Recompute::Attention, Recompute::Layer]).unwrap(),
            ..ONE_RANK
        };
        if (2..=max_ranks).contains(&(layout.pipeline * data * context * tensor)) {
            return layout;
        }
    }
}

#[test]
fn mixes_train_like_one_rank_in_float32() {
    let mut rng = Rng::with_seed(0);
    let job = Job::small();
    let expected = job.train(ONE_RANK);
    for _ in 0..40 {
        let layout = sample_layout(&mut rng, 8);
        let options = job.options.clone().vocabulary_parallel(rng.bool());
        let job = Job { options, micro_batch_size: rng.usize(1..=2), ..job.clone() };
        job.train(layout).assert_within_rounding(&expected, layout);
    }
}

#[test]
fn mixes_train_within_the_error_of_fp8() {
    let mut rng = Rng::with_seed(1);
    let in_f32 = Job::small().train(ONE_RANK);
    for recipe in every_fp8_recipe().into_iter().flatten() {
        let job = Job { recipe: Some(recipe), ..Job::small() };
        let on_one_rank = job.train(ONE_RANK);
        on_one_rank.assert_near(&in_f32, 3e-3, 1.0, recipe);
        for _ in 0..5 {
            let layout = sample_layout(&mut rng, 8);
            job.train(layout).assert_near(&on_one_rank, 3e-3, 1.0, (recipe, layout));
        }
    }
}

/// FP4 rounds eight times as coarsely as E4M3, and two layouts may round wholly differently.
#[test]
fn mixes_train_within_the_error_of_fp4() {
    let mut rng = Rng::with_seed(2);
    let in_f32 = Job::small().train(ONE_RANK);
    for recipe in [Recipe::nvfp4(), Recipe::mxfp4()] {
        let job = Job { recipe: Some(recipe), ..Job::small() };
        for _ in 0..5 {
            let layout = sample_layout(&mut rng, 8);
            job.train(layout).assert_near(&in_f32, 1.2e-2, 2.0, (recipe, layout));
        }
    }
}
