//! Giving each value of a region a place, and each place a register.

use super::build::{Builder, Def, ValueId};
use super::sweep::SPLAT_WIDTH;
use super::{Instruction, Map, Opcode, Operand, Place, Region, Width};

pub(super) fn compile(graph: &Builder) -> Region {
    let uses = graph.use_counts();
    let live = || graph.values.iter().enumerate().filter(|&(index, _)| uses[index] > 0);
    let inputs = graph.inputs.len();
    let outputs = graph.outputs.iter().map(|&(_, kind, width)| (kind, width));
    let operands = graph.inputs.iter().copied().chain(outputs);
    let mut region = Region {
        operands: operands.map(|(kind, width)| Operand { kind, width, time: 0 }).collect(),
        inputs,
        constants: Vec::new(),
        registers: Vec::new(),
        code: Vec::new(),
    };

    // A computed value is written straight to the output or concatenation that wants it.
    let mut places: Vec<Option<Place>> = vec![None; graph.values.len()];
    let offer = |places: &mut [Option<Place>], id: ValueId, place: Place| {
        let value = &graph.values[id.0];
        if !value.splat && matches!(value.def, Def::Compute(..) | Def::Concat(_)) {
            places[id.0].get_or_insert(place);
        }
    };
    let whole = |buffer| Place { buffer, offset: 0, splat: false };
    for (index, &(id, ..)) in graph.outputs.iter().enumerate() {
        offer(&mut places, id, whole(inputs + index));
    }
    for (index, value) in live() {
        if let Def::Constant(number) = value.def {
            let buffer = region.operands.len() + region.constants.len();
            places[index] = Some(Place { splat: true, ..whole(buffer) });
            region.constants.push([number; SPLAT_WIDTH]);
        }
    }
    let first_register = region.operands.len() + region.constants.len();
    for (index, value) in live().rev() {
        if let (Def::Compute(..) | Def::Concat(_), None) = (&value.def, places[index]) {
            let buffer = first_register + region.registers.len();
            places[index] = Some(Place { splat: value.splat, ..whole(buffer) });
            region.registers.push(if value.splat { Width::Fixed(SPLAT_WIDTH) } else { value.width });
        }
        if let (Def::Concat(parts), Some(mut place)) = (&value.def, places[index]) {
            for &(part, cols) in parts {
                offer(&mut places, part, place);
                place.offset += cols;
            }
        }
    }

    let mut places: Vec<Place> = places.into_iter().map(Option::unwrap_or_default).collect();
    let copy = |code: &mut Vec<Instruction>, source: Place, target: Place, width| {
        if source != target {
            let (opcode, width) = (Opcode::Map(Map::Copy), Some(width));
            code.push(Instruction { opcode, width, target, is_padded: false, sources: [source; 4] });
        }
    };
    for (index, value) in live() {
        match &value.def {
            Def::Constant(_) => {}
            Def::Input(input) => places[index] = whole(*input),
            Def::Slice(x, start) => {
                places[index] = Place { offset: places[x.0].offset + start, ..places[x.0] };
            }
            Def::Compute(opcode, operands) => {
                let sources = [0, 1, 2, 3].map(|i| places[operands[i.min(operands.len() - 1)].0]);
                let sweeps = !value.splat || matches!(opcode, Opcode::ReduceOp(_) | Opcode::Dot);
                let (opcode, width) = (*opcode, sweeps.then_some(value.width));
                let target = places[index];
                let is_padded = target
                    .buffer
                    .checked_sub(first_register)
                    .is_some_and(|register| region.registers[register] == value.width);
                region.code.push(Instruction { opcode, width, target, is_padded, sources });
            }
            Def::Concat(parts) => {
                let mut target = places[index];
                for &(part, cols) in parts {
                    copy(&mut region.code, places[part.0], target, Width::Fixed(cols));
                    target.offset += cols;
                }
            }
        }
    }
    for (index, &(id, _, width)) in graph.outputs.iter().enumerate() {
        copy(&mut region.code, places[id.0], whole(inputs + index), width);
    }
    defer_outputs(&mut region);
    time_operands(&mut region);
    share_registers(&mut region, first_register);
    region
}

/// Moves to the end each instruction that writes an output from registers and constants alone, if
/// nothing reads that output. More inputs have then had their last use, and can be overwritten.
fn defer_outputs(region: &mut Region) {
    let outputs = region.inputs..region.operands.len();
    let mut is_read = vec![false; outputs.end];
    let sources = region.code.iter().flat_map(|instruction| instruction.sources);
    sources.filter(|source| source.buffer < outputs.end).for_each(|source| is_read[source.buffer] = true);
    region.code.sort_by_key(|Instruction { target, sources, .. }| {
        outputs.contains(&target.buffer)
            && !is_read[target.buffer]
            && sources.iter().all(|source| source.buffer >= outputs.end)
    });
}

/// Records when inputs are last read and outputs first written. An instruction reads a column
/// before it writes that column, but may read other columns after.
fn time_operands(region: &mut Region) {
    let (inputs, outputs) = region.operands.split_at_mut(region.inputs);
    outputs.iter_mut().for_each(|output| output.time = usize::MAX);
    for (index, Instruction { target, sources, .. }) in region.code.iter().enumerate() {
        for source in sources {
            if let Some(input) = inputs.get_mut(source.buffer) {
                input.time = input.time.max(2 * index + usize::from(source.offset != target.offset));
            }
        }
        let output = target.buffer.checked_sub(inputs.len()).and_then(|at| outputs.get_mut(at));
        if let Some(output) = output {
            output.time = output.time.min(2 * index);
        }
    }
}

/// Lets registers of one width share storage when their lives do not overlap.
fn share_registers(region: &mut Region, first: usize) {
    let widths = std::mem::take(&mut region.registers);
    let mut last_use = vec![0; widths.len()];
    for (index, instruction) in region.code.iter().enumerate() {
        for place in instruction.sources.iter().chain([&instruction.target]) {
            if let Some(register) = place.buffer.checked_sub(first) {
                last_use[register] = index;
            }
        }
    }
    let mut homes: Vec<Option<usize>> = vec![None; widths.len()];
    let mut free: Vec<usize> = Vec::new();
    for (index, Instruction { target, sources, .. }) in region.code.iter_mut().enumerate() {
        let mut dying = Vec::new();
        for place in sources.iter_mut().chain([target]) {
            let Some(register) = place.buffer.checked_sub(first) else { continue };
            let home = *homes[register].get_or_insert_with(|| {
                let fits = free.iter().rposition(|&home| region.registers[home] == widths[register]);
                fits.map(|at| free.remove(at)).unwrap_or_else(|| {
                    region.registers.push(widths[register]);
                    region.registers.len() - 1
                })
            });
            place.buffer = first + home;
            if last_use[register] == index && !dying.contains(&home) {
                dying.push(home);
            }
        }
        free.append(&mut dying);
    }
}
