//! Barriers, and the instructions that pass values between lanes.

use anyhow::{Context, Result, ensure};

use super::{Effect, Parts};
use crate::warp::each;

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    if matches!(parts.name, "bar" | "barrier") && !parts.modifiers.contains(&"warp") {
        return barrier(parts);
    }
    parts.require(&["sync"])?;
    let last = parts.operands.last().context("expected operands")?;
    let members = parts.names.register(last)?;
    let name = parts.name;
    match name {
        "shfl" => shuffle(parts, members),
        "vote" => {
            let mode = parts.require(&["all", "any", "ballot"])?.to_owned();
            let [result, condition, _] = parts.operands()?;
            let result = parts.names.register(result)?;
            let condition = parts.names.condition(condition)?;
            let _ = parts.kind()?;
            Ok(Effect::Together(
                members,
                Box::new(move |warp, _, lanes| {
                    let votes = warp.holding(condition) & lanes;
                    let value = match mode.as_str() {
                        "all" => (votes == lanes).into(),
                        "any" => (votes != 0).into(),
                        _ => votes.into(),
                    };
                    each(lanes).for_each(|lane| warp.registers[result][lane] = value);
                    Ok(())
                }),
            ))
        }
        "redux" => {
            let combine: fn(i128, i128) -> i128 = match parts.require(&["add", "min", "max"])? {
                "add" => |a, b| a + b,
                "min" => Ord::min,
                _ => Ord::max,
            };
            let kind = parts.kind()?;
            let [result, source, _] = parts.registers(parts.operands)?;
            Ok(Effect::Together(
                members,
                Box::new(move |warp, _, lanes| {
                    let value =
                        each(lanes).map(|lane| kind.value(warp.registers[source][lane])).reduce(combine).unwrap_or(0);
                    each(lanes).for_each(|lane| warp.registers[result][lane] = value as u64);
                    Ok(())
                }),
            ))
        }
        "elect" => {
            parts.needs(90)?;
            let results = parts.names.list(&parts.operands::<2>()?[0])?;
            let [number, is_elected] = results.try_into().ok().context("expected a lane and a predicate")?;
            Ok(Effect::Together(
                members,
                Box::new(move |warp, _, lanes| {
                    let elected = lanes.trailing_zeros();
                    for lane in each(lanes) {
                        warp.registers[number][lane] = elected.into();
                        warp.registers[is_elected][lane] = (lane as u32 == elected).into();
                    }
                    Ok(())
                }),
            ))
        }
        _ => parts.require(&["warp"]).map(|_| {
            Effect::Together(
                members,
                Box::new(|warp, _, _| {
                    warp.phase = warp.phase.wrapping_add(1);
                    warp.lanes_out_of_step = 0;
                    Ok(())
                }),
            )
        }),
    }
}

fn barrier(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let waits = parts.require(&["sync", "arrive"])? == "sync";
    let is_aligned = parts.flag("aligned") || parts.name == "bar";
    let (number, count) = match parts.operands {
        [number] if waits => (number, None),
        [number, count] => (number, Some(parts.names.register(count)?)),
        _ => anyhow::bail!("expected a barrier and a count"),
    };
    Ok(Effect::Barrier { number: parts.names.register(number)?, count, is_aligned, waits })
}

fn shuffle(parts: &mut Parts<'_, '_>, members: usize) -> Result<Effect> {
    let mode = parts.require(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    parts.require(&["b32"])?;
    let all = parts.operands::<5>()?;
    let results = parts.names.list(&all[0])?;
    let [source, offset, bounds] = parts.registers(&all[1..4])?;
    Ok(Effect::Together(
        members,
        Box::new(move |warp, _, lanes| {
            let values = warp.registers[source];
            for lane in each(lanes) {
                let own = lane as i32;
                let offset = warp.registers[offset][lane] as i32 & 31;
                let bounds = warp.registers[bounds][lane] as i32;
                let segment = bounds >> 8 & 31;
                let edge = own & segment | bounds & 31 & !segment;
                let wanted = match mode {
                    b'u' => own - offset,
                    b'd' => own + offset,
                    b'b' => own ^ offset,
                    _ => own & segment | offset & !segment,
                };
                let in_range = if mode == b'u' { wanted >= edge } else { wanted <= edge };
                let other = if in_range { wanted as usize } else { lane };
                ensure!(lanes >> other & 1 == 1, "uninitialised: lane {lane} reads lane {other}, which takes no part");
                results
                    .iter()
                    .zip([values[other], in_range.into()])
                    .for_each(|(&result, value)| warp.registers[result][lane] = value);
            }
            Ok(())
        }),
    ))
}
