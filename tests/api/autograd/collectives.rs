//! Collectives on a tape give one rank's gradients.

use super::*;

type SharedOut = fn(&Tape, &Var, &Parallel) -> Result<Var>;

/// `function`'s output, and the gradient of its input, which every rank holds whole.
fn run(device: &Device, function: impl FnOnce(&Tape, &Var) -> Result<Var>) -> Result<Vec<Tensor>> {
    on_tape(&Autocast::new(device, None)?, &(), |tape| {
        let x = tape.input(&random(device, &[7, 2, 6], 0))?;
        let y = function(tape, &x)?;
        let gradients = tape.backward_with(&[(&y, &random(device, y.shape(), 1))])?;
        Ok(vec![y.value().clone(), gradients.of(&x)?])
    })
}

#[test]
fn work_that_is_shared_out_by_hand_gives_one_ranks_results() -> Result<()> {
    // Each rank sums the tanh of its share of the features.
    let by_features = |tape: &Tape, x: &Var, parallel: &Parallel| {
        let x = tape.enter_tensor_parallel(parallel, &tape.scatter_sequence(parallel, x)?)?;
        let partial_sum = x.narrow(2, parallel.group().shard(6))?.tanh()?.sum(2)?;
        tape.gather_sequence(parallel, &tape.leave_tensor_parallel(parallel, &partial_sum)?, GatheredGradient::Whole)
    };
    // Each rank takes the softmax over the sequence for its features, and then over the features for its tokens.
    let resharded = |tape: &Tape, x: &Var, parallel: &Parallel| {
        let group = parallel.group();
        let by_tokens = Parallel::sequence(group.clone());
        let x = tape.all_to_all(group, &tape.scatter_sequence(&by_tokens, x)?, 0, 2)?.softmax(0)?;
        let x = tape.all_gather(group, &x, 2, 6, GatheredGradient::Partial)?.narrow(0, group.shard(7))?.softmax(2)?;
        let x = tape.gather_sequence(&by_tokens, &x, GatheredGradient::Partial)?.narrow(2, group.shard(6))?;
        tape.all_gather(group, &x, 2, 6, GatheredGradient::Whole)
    };
    let functions: [SharedOut; 2] = [by_features, resharded];
    for function in functions {
        let expected = run(&cpu(), |tape, x| function(tape, x, &Parallel::default()))?;
        for parallelism in Parallelism::BOTH {
            for found in
                on_ranks(3, parallelism, |device, parallel| run(device, |tape, x| function(tape, x, parallel)))?
            {
                assert_all_close(&found, &expected, 1e-5, parallelism);
            }
        }
    }
    Ok(())
}
