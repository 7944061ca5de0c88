//! The text model and the examples that the options of `rillgraph train` ask for.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph_text::{TOKEN_TYPE_IDS, Task, TaskConfig, TextModel};

use super::examples::{Classes, Examples, Kind, RowEncoder, Target, table};
use super::{config, is_regression, load_text, tokenizer, words};
use crate::console;
use crate::train::{Arguments, DEFAULT_LOSS, DEFAULT_TARGET, TaskName, in_natural_order, shown_labels};
use crate::training_record::TrainingRecord;

/// The logits of a text take memory for each token and each word of the vocabulary, so long contexts are not the default.
const LANGUAGE_LENGTH: usize = 1024;

/// Loads the model and gives it the task. Only the rank that `reports` says anything.
pub(crate) fn prepare(arguments: &Arguments, reports: bool) -> Result<(Model, Examples)> {
    let options = &arguments.text;
    let text = load_text(&arguments.model, &arguments.import)?;
    let name = options.task.unwrap_or(match text.task() {
        Task::Classify(_) => TaskName::Classify,
        Task::Tag(_) => TaskName::Tag,
        Task::Generate => TaskName::Generate,
        _ => TaskName::Embed,
    });
    let target = match name {
        TaskName::Classify | TaskName::Tag => Some(arguments.target.as_deref().unwrap_or(DEFAULT_TARGET).to_owned()),
        TaskName::Embed | TaskName::Generate => arguments.target.clone(),
    };
    let columns = Vec::from_iter(options.text.iter().cloned().chain(target));
    let (task, kind) = task(arguments, name, &text, &columns)?;

    if reports {
        report(&text, &task, options.dropout);
    }
    let has_pairs = name == TaskName::Classify && options.text.len() == 2;
    let mut task_config = TaskConfig::new(task).dropout(options.dropout.unwrap_or(0.0)).seed(arguments.seed);
    task_config = if has_pairs { task_config.pairs() } else { task_config };
    task_config = options.lora.map(usize::from).into_iter().fold(task_config, TaskConfig::lora);
    let text = text.for_task(&task_config)?;
    let mut tokenizer = tokenizer(&text, options.max_length)?;
    if name == TaskName::Generate && options.max_length.is_none() && tokenizer.max_length() > LANGUAGE_LENGTH {
        tokenizer = tokenizer.with_max_length(LANGUAGE_LENGTH)?;
    }
    let mut model = text.into_model();

    let loss = if let Kind::Classify { loss, .. } = &kind { Some(loss.clone()) } else { None };
    TrainingRecord { texts: options.text.clone(), max_length: options.max_length, loss, ..TrainingRecord::default() }
        .record_in(&mut model);
    let has_types = model.program.inputs().any(|(input, _)| input == TOKEN_TYPE_IDS);
    let text_count = options.text.len();
    let examples = Examples(Arc::new(RowEncoder {
        kind,
        tokenizer,
        columns,
        text_count,
        has_header: arguments.header,
        has_types,
    }));
    if reports {
        examples.check(&arguments.data)?;
        examples.check(&arguments.validation)?;
    }
    Ok((model, examples))
}

fn report(text: &TextModel, task: &Task, dropout: Option<f64>) {
    if task != text.task() && !task.labels().is_empty() {
        console::note(format_args!("the model gets a new head for {}", shown_labels(task.labels())));
    }
    if task.labels().iter().any(|label| label.parse::<f64>().is_ok_and(|number| number.fract() != 0.0)) {
        console::warn("each number of the target is taken for a class; to predict numbers, use --loss mse");
    }
    let rates = config(text).into_iter().filter(|(key, _)| key.contains("drop") && !key.starts_with("summary_"));
    let published = rates.filter_map(|(_, rate)| rate.as_f64()).fold(0.0, f64::max);
    if dropout.is_none() && published > 0.0 && text.unpad_report().is_none() {
        console::note(format_args!(
            "there is no dropout; for that of the model's configuration, use --dropout {published}"
        ));
    }
}

/// `columns` are those of the texts, and then any of the target.
fn task(arguments: &Arguments, name: TaskName, text: &TextModel, columns: &[String]) -> Result<(Task, Kind)> {
    let text_count = arguments.text.text.len();
    let loss = arguments.loss.as_str();
    ensure!(
        name == TaskName::Classify || loss == DEFAULT_LOSS,
        "this task has a loss of its own, so --loss would be ignored"
    );
    ensure!(name == TaskName::Generate || !arguments.text.chat, "--chat is only for --task generate");
    let own_labels = match (name, text.task()) {
        (TaskName::Classify, Task::Classify(labels)) | (TaskName::Tag, Task::Tag(labels)) => labels.as_slice(),
        _ => &[],
    };
    let classes = || {
        let mut cells = BTreeSet::new();
        for row in table(&arguments.data, columns, arguments.header).rows() {
            let row = row?;
            match name {
                TaskName::Tag => cells.extend(words::items(row.wanted(text_count))),
                _ => _ = cells.insert(row.wanted(text_count).text().trim().to_owned()),
            }
        }
        // An empty cell is reported with its line when the rows are read again.
        cells.remove("");
        classes(cells, own_labels)
    };
    Ok(match name {
        TaskName::Classify => {
            let has_one_score = own_labels.len() == 1;
            let score = if has_one_score { own_labels.to_vec() } else { columns[text_count..].to_vec() };
            let trained_with = TrainingRecord::of(text.model())?.loss.filter(|_| has_one_score);
            let default = trained_with.as_deref().unwrap_or(match has_one_score {
                true if is_regression(text) => "mse",
                true => "binary-cross-entropy",
                false => "cross-entropy",
            });
            let loss = if loss == DEFAULT_LOSS { default } else { loss }.to_owned();
            let (labels, target) = match loss.as_str() {
                "cross-entropy" => classes().map(|classes| (classes.labels.clone(), Target::Class(classes)))?,
                "binary-cross-entropy" => (score, Target::Probability),
                "mse" | "huber" => (score, Target::Number),
                _ => bail!("the loss of a classifier is cross-entropy, binary-cross-entropy, mse or huber"),
            };
            (Task::Classify(labels), Kind::Classify { target, loss })
        }
        TaskName::Tag => {
            ensure!(text_count == 1, "--task tag takes one column of --text");
            classes().map(|classes| (Task::Tag(classes.labels.clone()), Kind::Tag(classes)))?
        }
        TaskName::Embed => {
            ensure!(
                text_count == 2,
                "--task embed learns from pairs, so give --text two columns\n  hint: to predict a column, use --task classify"
            );
            (Task::Embed, Kind::Embed { has_scores: arguments.target.is_some() })
        }
        TaskName::Generate => {
            ensure!(
                arguments.target.is_none(),
                "--task generate has no --target; give a completion as a second --text"
            );
            let is_chat = arguments.text.chat;
            ensure!(
                !is_chat || text_count == 2,
                "--chat needs two columns of --text: the user's message and the reply"
            );
            (Task::Generate, Kind::Generate { template: is_chat.then(|| text.chat_template()).transpose()? })
        }
    })
}

/// The classes for the labels of the data. A model keeps its `own` if the data has any of them, or has just their numbers.
fn classes(cells: BTreeSet<String>, own: &[String]) -> Result<Classes> {
    let numbers = Vec::from_iter((0..own.len()).map(|class| class.to_string()));
    let numbered = |names: &[String]| names.iter().cloned().zip(0..).collect();
    if own.len() > 1 && own.iter().any(|label| cells.contains(label)) {
        return Ok(Classes { labels: own.to_vec(), by_cell: numbered(own) });
    }
    if own.len() > 1 && cells == BTreeSet::from_iter(numbers.iter().cloned()) {
        return Ok(Classes { labels: own.to_vec(), by_cell: numbered(&numbers) });
    }
    let labels = in_natural_order(cells);
    ensure!(labels.len() > 1, "there is nothing to tell apart: the labels of the data are {}", shown_labels(&labels));
    Ok(Classes { by_cell: numbered(&labels), labels })
}
