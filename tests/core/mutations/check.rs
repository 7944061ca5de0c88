//! Giving a parser many changed files.

use std::path::Path;

use fastrand::Rng;

use super::edit::Edit;

/// Reads a file, and uses what it has read.
pub(crate) type Target = fn(&[u8]) -> rillgraph::Result<()>;

/// Some files must be refused and some not, or the changes do not reach far.
pub(crate) fn check(name: &str, target: Target, edit: Edit, count: usize, seeds: Vec<Vec<u8>>) {
    if let Some(folder) = std::env::var_os("RILLGRAPH_CORPUS").map(|corpus| Path::new(&corpus).join(name)) {
        std::fs::create_dir_all(&folder).unwrap();
        seeds.iter().enumerate().for_each(|(at, seed)| std::fs::write(folder.join(at.to_string()), seed).unwrap());
    }
    let mut rng = Rng::with_seed(0);
    let files = (0..count).filter_map(|at| edit(&seeds[at % seeds.len()], &mut rng));
    let (read, refused): (Vec<_>, Vec<_>) = files.map(|file| target(&file)).partition(Result::is_ok);
    assert!(read.len().min(refused.len()) > count / 20, "{} read and {} refused", read.len(), refused.len());
}
