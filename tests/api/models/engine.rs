//! Continuous batching: each request gets the tokens that it gets alone, whatever the others do.

use super::rope::scaled_fixture;
use super::*;

const PAGE: usize = KvCache::PAGE_TOKENS;

#[derive(Clone, Debug)]
struct Case {
    prompt: Vec<u32>,
    sampling: Sampling,
    max_new_tokens: usize,
    stop_tokens: Vec<u32>,
}

impl Case {
    fn greedy(prompt: Vec<u32>, max_new_tokens: usize) -> Self {
        Self { prompt, sampling: Sampling::greedy(), max_new_tokens, stop_tokens: Vec::new() }
    }

    /// Half of the prompts start alike.
    fn random(rng: &mut Rng, max_length: usize) -> Self {
        let length = rng.usize(1..=max_length);
        let mut prompt = if rng.bool() { ids(rng.u32(length as u32 / 2..=length as u32)) } else { Vec::new() };
        prompt.resize_with(length, || rng.u32(..VOCABULARY));
        let seeded = Sampling::seeded(rng.u64(..));
        let sampling =
            [Sampling::greedy(), seeded, seeded.top_k(5), seeded.temperature(2.0).top_p(0.8)][rng.usize(..4)];
        Self { prompt, sampling, max_new_tokens: rng.usize(..30), stop_tokens: vec![rng.u32(..VOCABULARY)] }
    }

    fn request(&self) -> Request {
        let request = Request::new(self.prompt.clone()).sampling(self.sampling);
        request.max_new_tokens(self.max_new_tokens).stop_tokens(&self.stop_tokens)
    }

    fn alone(&self, model: &Model, cx: &Context) -> Result<Vec<u32>> {
        let generation = model.generate(cx, &self.prompt, self.sampling)?.stop_tokens(&self.stop_tokens);
        generation.take(self.max_new_tokens).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Outcome {
    tokens: Vec<u32>,
    end: Option<Result<StopReason>>,
}

/// Adds up to `per_step` of `cases` before each step, and runs until all have left.
fn run(engine: &mut Engine<'_>, cases: &[Case], per_step: usize) -> Result<Vec<Outcome>> {
    let mut outcomes = vec![Outcome::default(); cases.len()];
    let mut arrivals = cases.chunks(per_step);
    while arrivals.len() > 0 || !engine.is_idle() {
        for case in arrivals.next().unwrap_or_default() {
            engine.add(case.request())?;
        }
        for event in engine.step()? {
            match event {
                Event::Token { request, token, .. } => outcomes[request as usize].tokens.push(token),
                Event::Finished { request, reason, .. } => outcomes[request as usize].end = Some(Ok(reason)),
                Event::Failed { request, error, .. } => outcomes[request as usize].end = Some(Err(error)),
                _ => unreachable!(),
            }
        }
        let usage = engine.cache().usage();
        assert!(usage.unused_slots <= usage.sequences * (PAGE - 1), "{usage:?}");
    }
    assert!(outcomes.iter().all(|outcome| outcome.end.is_some()));
    assert_eq!(engine.cache().byte_len(), 0);
    Ok(outcomes)
}

/// Runs random requests in a cache that is too small for all of them.
fn assert_like_alone(model: &Model, cx: &Context, seed: u64, max_length: usize) -> Result<EngineStats> {
    let mut rng = Rng::with_seed(seed);
    let cases: Vec<_> = (0..16).map(|_| Case::random(&mut rng, max_length)).collect();
    let cache = model.cache()?.with_max_pages((max_length + 30).div_ceil(PAGE) + 3);
    let mut engine = Engine::new(model, cx, cache)?.max_prefill_tokens(rng.usize(5..40))?;
    for (case, outcome) in cases.iter().zip(run(&mut engine, &cases, 3)?) {
        assert_eq!(outcome.tokens, case.alone(model, cx)?, "{case:?} with seed {seed}");
    }
    Ok(engine.stats())
}

fn inference() -> Context {
    Context::inference(&cpu(), None).unwrap()
}

#[test]
fn requests_that_wait_share_and_are_preempted_get_the_tokens_that_they_get_alone() -> Result<()> {
    let mut stats = Vec::new();
    for (seed, name) in (0..).zip(DECODERS) {
        let model = load(name, &cpu());
        stats.push(assert_like_alone(&model, &inference(), seed, model.architecture().max_tokens().min(70))?);
    }
    let model = load("llama_tied", &cpu());
    for seed in 10..16 {
        stats.push(assert_like_alone(&model, &inference(), seed, [8, 40][seed as usize % 2])?);
    }
    assert!(stats.iter().any(|stats| stats.preemptions > 0) && stats.iter().any(|stats| stats.shared_tokens > 0));
    Ok(())
}

#[test]
fn so_they_do_on_several_ranks() {
    on_every_layout(|device, options| {
        let model = Model::load(fixture("llama_tied"), device, &options)?;
        assert_like_alone(&model, &Context::inference(device, None)?, 0, 40).map(drop)
    });
}

#[test]
fn so_they_do_where_rope_follows_the_length() -> Result<()> {
    for name in ["dynamic", "longrope"] {
        let model = scaled_fixture(name).load()?;
        for (seed, max_length) in (0..).zip([8, 20, 40]) {
            assert_like_alone(&model, &inference(), seed, max_length)?;
        }

        // The last two outgrow the cache after they have passed the original context, and are computed again.
        let cases = [20, 14, 19].map(|length| Case::greedy(ids(length + 1)[1..].to_vec(), 40));
        let mut engine = Engine::new(&model, &inference(), model.cache()?.with_max_pages(7))?;
        for (case, outcome) in cases.iter().zip(run(&mut engine, &cases, 3)?) {
            assert_eq!(outcome.tokens, case.alone(&model, &inference())?, "{name}");
        }
        assert!(engine.stats().preemptions > 1);
    }
    Ok(())
}

#[test]
fn so_they_do_in_fp8_under_batch_invariance() -> Result<()> {
    let model = Model::load(fixture("llama_tied"), &cpu(), &ModelOptions::default().dtype(DType::BF16))?;
    let cx = Context::inference(&cpu(), Recipe::current(Format::E4M3))?.batch_invariant()?;
    assert_like_alone(&model, &cx, 0, 40).map(drop)
}

#[test]
fn a_dynamic_rope_generation_is_a_prompt_and_then_a_pass_for_each_token() -> Result<()> {
    let model = scaled_fixture("dynamic").load()?;
    let mut cache = model.cache()?;
    cache.add(0)?;
    let mut input = ids(14);
    for token in Case::greedy(ids(14), 12).alone(&model, &inference())? {
        let logits = model.extend(&inference(), &mut cache, &[(0, &input)], Logits::Last)?;
        input = vec![Sampler::new(Sampling::greedy())?.pick(&values(&logits))?];
        assert_eq!(input, [token]);
    }
    Ok(())
}

#[test]
fn a_common_prefix_is_computed_and_held_once() -> Result<()> {
    let model = load("llama_tied", &cpu());
    let mut engine = Engine::new(&model, &inference(), model.cache()?)?.max_prefill_tokens(40)?;
    for last in 0..5 {
        engine.add(Request::new([ids(70), vec![last]].concat()).stop_tokens(&[]))?;
    }
    for _ in 0..3 {
        engine.step()?;
    }
    assert_eq!([engine.stats().running as u64, engine.stats().shared_tokens], [5, 4 * 64]);
    assert_eq!([engine.cache().usage().pages, engine.cache().usage().shared_pages], [4 + 5, 4]);
    Ok(())
}

#[test]
fn a_long_prompt_does_not_stall_decoding_and_a_cancelled_request_frees_its_pages() -> Result<()> {
    let model = load("llama_tied", &cpu());
    let mut engine = Engine::new(&model, &inference(), model.cache()?)?.max_prefill_tokens(32)?.max_running(2)?;
    let [short, long, last] =
        [vec![9, 8], ids(200), vec![7]].map(|prompt| engine.add(Request::new(prompt).stop_tokens(&[])).unwrap());
    for _ in 0..6 {
        assert!(matches!(engine.step()?[..], [Event::Token { request, .. }] if request == short));
    }
    assert_eq!([engine.stats().running, engine.stats().waiting], [2, 1]);
    assert_eq!([long, last, long, 99].map(|request| engine.cancel(request)), [true, true, false, false]);
    assert_eq!(engine.cache().usage().pages, 1);
    assert!(engine.cancel(short) && engine.is_idle() && engine.step()?.is_empty());
    Ok(())
}

#[test]
fn each_request_stops_for_its_own_reason() -> Result<()> {
    let model = load("gpt2", &cpu());
    let first_token = Case::greedy(ids(3), 1).alone(&model, &inference())?;
    let cases = [
        Case { stop_tokens: first_token, ..Case::greedy(ids(3), 1) },
        Case::greedy(ids(3), 0),
        Case::greedy(ids(3), 4),
        Case::greedy(ids(30), 99),
    ];
    for (max_pages, last_length, last_reason) in [(3, 11, StopReason::Positions), (2, 3, StopReason::CacheLimit)] {
        let mut engine = Engine::new(&model, &inference(), model.cache()?.with_max_pages(max_pages))?;
        let outcomes = run(&mut engine, &cases, 4)?.into_iter();
        let ends: Vec<_> = outcomes.map(|outcome| (outcome.tokens.len(), outcome.end.unwrap().unwrap())).collect();
        let max_new_tokens = StopReason::MaxNewTokens;
        assert_eq!(
            ends,
            [(1, StopReason::StopToken), (0, max_new_tokens), (4, max_new_tokens), (last_length, last_reason)]
        );
    }
    Ok(())
}

#[test]
fn a_request_that_fails_leaves_the_others_running() -> Result<()> {
    let model = load("llama", &cpu());
    let embedding = &model.parameters()[0];
    let mut table = values(&embedding.value()?);
    let poisoned_id = VOCABULARY - 1;
    *table.last_mut().unwrap() = f32::NAN;
    embedding.set_value(&tensor(&cpu(), &embedding.value()?.shape()[..], &table))?;

    let cases = [Case::greedy(vec![3, poisoned_id], 2), Case::greedy(ids(5), 2)];
    let outcomes = run(&mut Engine::new(&model, &inference(), model.cache()?)?, &cases, 2)?;
    assert_refused(outcomes[0].end.clone().unwrap(), &["NaN"]);
    assert_eq!(outcomes[1].tokens, cases[1].alone(&model, &inference())?);
    Ok(())
}

#[test]
fn under_batch_invariance_a_request_ends_where_rope_would_follow_its_length() -> Result<()> {
    let model = scaled_fixture("dynamic").load()?;
    let limit = model.architecture().max_positions;
    let mut engine = Engine::new(&model, &inference().batch_invariant()?, model.cache()?)?;
    assert_refused(engine.add(Request::new(ids(limit as u32 + 1))), &["batch invariance", &format!("past {limit}")]);

    let outcomes = run(&mut engine, &[Case::greedy(ids(limit as u32 - 2), 9)], 1)?;
    assert_eq!(outcomes[0].tokens.len(), 3);
    assert_eq!(outcomes[0].end.clone().unwrap()?, StopReason::Positions);
    Ok(())
}

#[test]
fn what_could_never_run_is_refused() -> Result<()> {
    let model = load("gpt2", &cpu());
    let cx = inference();
    let mut engine = Engine::new(&model, &cx, model.cache()?.with_max_pages(1))?;
    assert_refused(engine.add(Request::new([])), &["empty"]);
    assert_refused(engine.add(Request::new(ids(41))), &["41 tokens", "40 positions"]);
    assert_refused(engine.add(Request::new(ids(17))), &["17 tokens", "allows only 16"]);
    assert_refused(engine.add(Request::new([VOCABULARY])), &["token id 61"]);
    assert_refused(engine.add(Request::new([1]).sampling(Sampling::seeded(0).top_k(0))), &["top-k"]);
    assert!(engine.is_idle());
    assert_refused(engine.max_running(0), &["at least 1"]);

    assert_refused(Engine::new(&model, &cx, model.cache()?.with_max_bytes(10)), &["limit of 10"]);
    assert_refused(Engine::new(&load("bert", &cpu()), &cx, model.cache()?), &["encoder"]);
    let mut used = model.cache()?;
    used.add(0)?;
    assert_refused(Engine::new(&model, &cx, used), &["has sequences"]);
    Ok(())
}
