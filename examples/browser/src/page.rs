//! What the page's script calls. Only numbers cross the boundary, so it needs no generated bindings.

use std::cell::RefCell;

use crate::Trainer;

#[link(wasm_import_module = "page")]
unsafe extern "C" {
    /// Throws an exception whose message is the UTF-8 text at this place in the module's memory.
    safe fn fail(text: *const u8, len: usize) -> !;
}

thread_local! {
    static TRAINER: RefCell<rillgraph::Result<Trainer>> = RefCell::new(Trainer::new());
}

/// Takes one training step, and returns its loss. The first call also builds and compiles the model.
#[unsafe(no_mangle)]
extern "C" fn train_step() -> f32 {
    let loss = TRAINER.with_borrow_mut(|trainer| trainer.as_mut().map_err(|error| error.clone())?.step());
    loss.unwrap_or_else(|error| {
        let message = error.to_string();
        fail(message.as_ptr(), message.len())
    })
}
