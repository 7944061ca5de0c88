//! Compiling a region: assigning a location to each value, emitting instructions and allocating registers.

use super::build::{Builder, Def, ValueId, opcode_of};
use super::sweep::SPLAT_WIDTH;
use super::{Instruction, Location, Map, Opcode, Operand, Region, Register, Width};

pub(super) fn compile(graph: &Builder) -> Region {
    let uses = graph.use_counts();
    let live = || graph.values.iter().enumerate().filter(|&(index, _)| uses[index] > 0);
    let inputs = graph.inputs.len();
    let outputs = graph.outputs.iter().map(|output| output.operand);
    let mut region = Region {
        operands: graph.inputs.iter().copied().chain(outputs).collect(),
        inputs,
        constants: Vec::new(),
        registers: Vec::new(),
        code: Vec::new(),
        by_columns: None,
    };

    // To avoid a copy, a computed value is written directly into an output or concatenation that uses
    // it. The first location that is proposed for it wins. Other values get a virtual register each.
    let mut locations: Vec<Option<Location>> = vec![None; graph.values.len()];
    let propose = |locations: &mut [Option<Location>], id: ValueId, location: Location| {
        let value = &graph.values[id.0];
        if !value.splat && matches!(value.def, Def::Compute(..) | Def::Concat(_)) {
            locations[id.0].get_or_insert(location);
        }
    };
    let start_of = |buffer| Location { buffer, offset: 0, splat: false };
    for (index, output) in graph.outputs.iter().enumerate() {
        propose(&mut locations, output.value, start_of(inputs + index));
    }
    for (index, value) in live() {
        if let Def::Constant(element) = value.def {
            let buffer = region.operands.len() + region.constants.len();
            locations[index] = Some(Location { splat: true, ..start_of(buffer) });
            let word = u64::from_ne_bytes(std::array::from_fn(|at| element[at % value.kind.size()]));
            region.constants.push([word; SPLAT_WIDTH]);
        }
    }
    let first_register = region.operands.len() + region.constants.len();
    for (index, value) in live().rev() {
        if matches!(value.def, Def::Compute(..) | Def::Concat(_)) && locations[index].is_none() {
            let buffer = first_register + region.registers.len();
            locations[index] = Some(Location { splat: value.splat, ..start_of(buffer) });
            let width = if value.splat { Width::Fixed(SPLAT_WIDTH) } else { value.width };
            region.registers.push(Register { width, element_size: value.kind.size() });
        }
        if let Def::Concat(parts) = &value.def
            && let Some(mut location) = locations[index]
        {
            for &(part, cols) in parts {
                propose(&mut locations, part, location);
                location.offset += cols;
            }
        }
    }

    // Emit the instructions, with copies for the values that could not be written directly.
    let mut locations: Vec<Location> = locations.into_iter().map(Option::unwrap_or_default).collect();
    let copy = |code: &mut Vec<Instruction>, source: Location, target: Location, kind, width| {
        if source != target {
            let opcode = opcode_of(Map::Copy, kind);
            code.push(Instruction { opcode, kind, width: Some(width), target, is_padded: false, sources: [source; 4] });
        }
    };
    for (index, value) in live() {
        match &value.def {
            Def::Constant(_) => {}
            Def::Input(input) => locations[index] = start_of(*input),
            Def::Slice(x, start) => {
                locations[index] = Location { offset: locations[x.0].offset + start, ..locations[x.0] };
            }
            Def::Compute(opcode, operands) => {
                let sources = [0, 1, 2, 3].map(|i| locations[operands[i.min(operands.len() - 1)].0]);
                let has_width = !value.splat || matches!(opcode, Opcode::Reduce(_) | Opcode::Dot);
                let width = has_width.then_some(value.width);
                let target = locations[index];
                let is_padded = target
                    .buffer
                    .checked_sub(first_register)
                    .is_some_and(|register| region.registers[register].width == value.width);
                region.code.push(Instruction { opcode: *opcode, kind: value.kind, width, target, is_padded, sources });
            }
            Def::Concat(parts) => {
                let mut target = locations[index];
                for &(part, cols) in parts {
                    copy(&mut region.code, locations[part.0], target, value.kind, Width::Fixed(cols));
                    target.offset += cols;
                }
            }
        }
    }
    for (index, output) in graph.outputs.iter().enumerate() {
        let Operand { kind, width, .. } = output.operand;
        copy(&mut region.code, locations[output.value.0], start_of(inputs + index), kind, width);
    }
    defer_outputs(&mut region);
    record_operand_times(&mut region);
    allocate_registers(&mut region, first_register);
    region
}

/// Moves to the end each instruction that writes an output from registers and constants alone, if
/// nothing reads that output. More inputs have then had their last use, and can be overwritten.
fn defer_outputs(region: &mut Region) {
    let outputs = region.inputs..region.operands.len();
    let mut is_read = vec![false; outputs.end];
    let sources = region.code.iter().flat_map(|instruction| instruction.sources);
    sources.filter(|source| source.buffer < outputs.end).for_each(|source| is_read[source.buffer] = true);
    let (deferred, others): (Vec<_>, Vec<_>) =
        region.code.iter().partition(|Instruction { target, sources, .. }| {
            outputs.contains(&target.buffer)
                && !is_read[target.buffer]
                && sources.iter().all(|source| source.buffer >= outputs.end)
        });
    region.code = [others, deferred].concat();
}

/// Records when inputs are last read and outputs first written.
///
/// An instruction reads each column before it writes the same column. If its source and target have
/// different offsets, it may read a column after writing it, so that read counts as later than the write.
/// To make room for that, instruction `i` writes at time `2i`, and such a read is at time `2i + 1`.
fn record_operand_times(region: &mut Region) {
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

/// Maps virtual registers to physical ones by linear scan. Virtual registers of the same shape share
/// a physical register if their live ranges do not overlap. `first` is the buffer number of register 0.
fn allocate_registers(region: &mut Region, first: usize) {
    let shapes = std::mem::take(&mut region.registers);
    let mut last_use = vec![0; shapes.len()];
    for (index, instruction) in region.code.iter().enumerate() {
        for location in instruction.sources.iter().chain([&instruction.target]) {
            if let Some(register) = location.buffer.checked_sub(first) {
                last_use[register] = index;
            }
        }
    }
    let mut assigned: Vec<Option<usize>> = vec![None; shapes.len()];
    let mut free: Vec<usize> = Vec::new();
    for (index, Instruction { target, sources, .. }) in region.code.iter_mut().enumerate() {
        let mut dying = Vec::new();
        // A new target takes the register of a source that dies here, if each column is read before it is written.
        if let Some(new) = target.buffer.checked_sub(first).filter(|&new| assigned[new].is_none()) {
            let is_aligned = |source: &Location| (source.offset, source.splat) == (target.offset, target.splat);
            let is_reusable = |&old: &usize| {
                let mut reads = sources.iter().filter(|source| source.buffer == first + old);
                last_use[old] == index && shapes[old] == shapes[new] && reads.all(is_aligned)
            };
            if let Some(old) = sources.iter().filter_map(|source| source.buffer.checked_sub(first)).find(is_reusable) {
                assigned[new] = assigned[old];
                last_use[old] = usize::MAX;
            }
        }
        for location in sources.iter_mut().chain([target]) {
            let Some(register) = location.buffer.checked_sub(first) else { continue };
            let physical = *assigned[register].get_or_insert_with(|| {
                let reusable = free.iter().rposition(|&physical| region.registers[physical] == shapes[register]);
                reusable.map(|at| free.remove(at)).unwrap_or_else(|| {
                    region.registers.push(shapes[register]);
                    region.registers.len() - 1
                })
            });
            location.buffer = first + physical;
            if last_use[register] == index && !dying.contains(&physical) {
                dying.push(physical);
            }
        }
        free.append(&mut dying);
    }
}
