//! Resuming and saving a run of any model, so that no usable checkpoint is lost.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ottava::checkpoint::{Checkpoint, LockedFolder, Stored, UserState};
use ottava::comm::{Settings, Transport};
use ottava::prelude::Mesh;

use super::divergence::{LossMonitor, Verdict};
use crate::checkpoint::{FileSizeFlag, is_same_folder_on_any_rank, keep_and_warn, lock_folder};
use crate::flags::{at_least_one, given_or_not};
use crate::output::log;

/// The subfolder of `--save` for a run's last state, if its loss has exploded.
const EXPLODED_FOLDER: &str = "exploded";

#[derive(Args)]
pub struct SaveFlags {
    /// Write a checkpoint to this folder at the end, or on SIGTERM, SIGINT or SIGUSR1. One that is there and is not
    /// resumed is kept in a subfolder
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Also write it after every this many steps
    #[arg(long, value_name = "STEPS", requires = "save", value_parser = at_least_one)]
    pub save_every: Option<usize>,
    #[command(flatten)]
    pub file_size: FileSizeFlag,
    /// Go on from this checkpoint, or start from these safetensors weights. The folder of --save need not have one yet
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,
    /// What to --resume instead, as long as the folder of both --save and --resume has no checkpoint
    #[arg(long, value_name = "DIR", requires = "save", requires = "resume")]
    start_from: Option<PathBuf>,
}

impl SaveFlags {
    /// Adds what all processes must agree on. Their paths may differ, so [`Saver`] compares what those lead to.
    pub fn add_to(&self, settings: Settings) -> Settings {
        let Self { save, save_every, file_size, resume, start_from } = self;
        settings
            .with("--save", given_or_not(save.as_ref().map(|_| "given")))
            .with("--save-every", given_or_not(*save_every))
            .with("--max-file-size", file_size.max_bytes())
            .with("--resume", given_or_not(resume.as_ref().map(|_| "given")))
            .with("--start-from", given_or_not(start_from.as_ref().map(|_| "given")))
    }

    pub fn is_due_after(&self, step: usize) -> bool {
        self.save_every.is_some_and(|interval| step.is_multiple_of(interval))
    }
}

/// What a [`Saver`] needs of one rank's part of a run. All ranks make each call.
pub trait Resumable {
    /// The steps that have been made, resumed ones included.
    fn steps(&self) -> usize;
    fn checkpoint(&mut self) -> Checkpoint<'_>;
    /// The rest of the run's state, such as its place in the data.
    fn user_state(&self) -> UserState;
    /// Takes on the state in `stored`, which was opened at `path`.
    fn restore(&mut self, stored: &Stored, path: &Path) -> Result<()>;
    /// Whether the restored state was trained on other data than this run's.
    fn has_new_data(&self) -> bool;
    /// The mean cross-entropy on a batch that never changes. It is the same on all ranks, and changes no state.
    fn fixed_batch_loss(&self) -> Result<f32>;
    fn vocabulary_size(&self) -> usize;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SaveReason {
    Periodic,
    /// The run ends or stops here.
    Last,
}

/// Why a state was not saved, and why the run cannot go on.
pub struct NotFinite {
    /// Such as the name of a tensor.
    pub what: String,
}

#[derive(Clone)]
pub struct SavedCheckpoint {
    pub path: PathBuf,
    pub steps: usize,
}

/// Where a run's checkpoints are.
#[derive(Clone, Default)]
pub struct SavedCheckpoints {
    /// The steps of the run's checkpoint in the folder of `--save`, if it has one there.
    pub saved_steps: Option<usize>,
    /// The newest one from before any rise of the loss that still lasts. It may be the one that was resumed.
    pub usable: Option<SavedCheckpoint>,
}

/// One rank's handle on the folders of `--save` and `--resume`. All ranks must make each call.
pub struct Saver<'a> {
    flags: &'a SaveFlags,
    mesh: &'a Mesh,
    /// Present with `--save`.
    folder: Option<LockedFolder>,
    /// Present with `--save`, once the run has started.
    monitor: Option<LossMonitor>,
    /// Whether a save would replace another run's checkpoint, or one of this run that has not exploded.
    is_folder_in_use: bool,
    /// The verdict on the checkpoint that the run last put in the folder.
    saved_verdict: Verdict,
    /// The verdict at the last save, whether or not that wrote anything.
    last_verdict: Verdict,
    checkpoints: SavedCheckpoints,
}

impl<'a> Saver<'a> {
    /// Locks the folder of `--save`. Call it before building the model, so that a second run is refused at once.
    pub fn open(flags: &'a SaveFlags, mesh: &'a Mesh) -> Result<Self> {
        let folder = flags.save.as_ref().map(|path| lock_folder(path, mesh)).transpose().context("--save")?;
        Ok(Self {
            flags,
            mesh,
            folder,
            monitor: None,
            is_folder_in_use: false,
            saved_verdict: Verdict::Usable,
            last_verdict: Verdict::Usable,
            checkpoints: SavedCheckpoints::default(),
        })
    }

    /// Resumes `run` if that is asked for, and keeps any other run's checkpoint that its saves would replace.
    pub fn start(&mut self, run: &mut impl Resumable) -> Result<()> {
        let Some(folder) = &mut self.folder else { return self.resume(run).map(drop) };
        // A folder that cannot be written should fail the run before its first step.
        run.checkpoint().prepare_in(folder).context("--save")?;
        let untrained_loss = run.fixed_batch_loss()?;
        let resumes_in_place = self.resume(run)?;
        let loss = if self.checkpoints.usable.is_some() { run.fixed_batch_loss()? } else { untrained_loss };

        if resumes_in_place {
            // On the same data, the run's own checkpoint is no measure, since it may have exploded.
            let initial_loss = if run.has_new_data() { loss } else { untrained_loss };
            let monitor = self.monitor.insert(LossMonitor::new(initial_loss, run.vocabulary_size()));
            self.saved_verdict = monitor.judge(loss);
            monitor.record_checkpoint(loss);
            self.checkpoints.saved_steps = Some(run.steps());
            self.is_folder_in_use = self.saved_verdict != Verdict::Exploded;
            if !self.is_folder_in_use {
                self.checkpoints.usable = None;
            }
        } else if let Some(folder) = &mut self.folder {
            self.monitor = Some(LossMonitor::new(loss, run.vocabulary_size()));
            let reason = "that this run does not --resume";
            self.is_folder_in_use = keep_and_warn(folder, self.mesh, reason).context("--save")?.is_some();
        }
        Ok(())
    }

    /// Returns whether it has resumed from the folder of `--save`.
    fn resume(&mut self, run: &mut impl Resumable) -> Result<bool> {
        let SaveFlags { resume: Some(path), start_from, .. } = self.flags else { return Ok(false) };
        let is_in_place = match &self.folder {
            Some(folder) => is_same_folder_on_any_rank(path, folder.path(), self.mesh)?,
            None => false,
        };
        ensure!(is_in_place || start_from.is_none(), "--start-from needs one folder for both --save and --resume");

        // Only the folder of `--save` may be empty. Any other is more likely a typing error than a first start.
        let is_first_start = is_in_place && !Stored::exists(path);
        let contents = if is_first_start { "the empty folder of --save" } else { "a path to resume from" };
        self.mesh.check_settings(&Settings::default().with("--resume", contents))?;
        if !is_first_start {
            self.restore(run, "--resume", path)?;
            return Ok(is_in_place);
        }
        match start_from {
            Some(first_path) => self.restore(run, "--start-from", first_path)?,
            None => self.log(format_args!("{} has no checkpoint yet, so the run starts at step 1", path.display())),
        }
        Ok(false)
    }

    /// Gives `run` the state at `path`, which `flag` has named.
    fn restore(&mut self, run: &mut impl Resumable, flag: &'static str, path: &Path) -> Result<()> {
        let stored = Stored::open(path, self.mesh).context(flag)?;
        let has_processes = self.mesh.size() > 1 && self.mesh.transport() != Some(Transport::Threads);
        if has_processes {
            // Opening compares checkpoints, but lets ranks have different plain weights.
            let checksum = format!("data with the checksum {:08x}", stored.checksum());
            self.mesh.check_settings(&Settings::default().with(flag, checksum))?;
        }

        run.restore(&stored, path)?;
        self.checkpoints.usable = Some(SavedCheckpoint { path: path.to_owned(), steps: run.steps() });
        Ok(())
    }

    /// Saves `run`, unless there is no `--save`, the folder has this step already, or the state is not usable.
    pub fn save(&mut self, run: &mut impl Resumable, reason: SaveReason) -> Result<Option<NotFinite>> {
        let Some(monitor) = &self.monitor else { return Ok(None) };
        if self.checkpoints.saved_steps == Some(run.steps()) {
            return Ok(None);
        }
        if let Some(name) = run.checkpoint().find_not_finite()? {
            return Ok(Some(NotFinite { what: name }));
        }
        let loss = run.fixed_batch_loss()?;
        if !loss.is_finite() {
            return Ok(Some(NotFinite { what: "the loss after its update".to_owned() }));
        }

        let had_exploded = self.last_verdict == Verdict::Exploded;
        let verdict = if had_exploded { monitor.judge_after_explosion(loss) } else { monitor.judge(loss) };
        match verdict {
            Verdict::Usable | Verdict::Spiked => self.replace_checkpoint(run, loss, verdict),
            Verdict::Exploded => self.save_exploded(run, loss, reason),
        }
        .context("--save")?;
        self.last_verdict = verdict;
        Ok(None)
    }

    /// At the start of a spike, it first keeps the checkpoint from before.
    fn replace_checkpoint(&mut self, run: &mut impl Resumable, loss: f32, verdict: Verdict) -> Result<()> {
        let (Some(folder), Some(monitor)) = (&mut self.folder, &mut self.monitor) else { return Ok(()) };
        let steps = run.steps();
        if verdict == Verdict::Spiked && self.saved_verdict == Verdict::Usable {
            let reason = format!("from before the loss rose to {loss:.3} at step {steps}");
            if let Some(kept) = keep_and_warn(folder, self.mesh, &reason)?
                && let Some(usable) = &mut self.checkpoints.usable
            {
                usable.path = kept.path;
            }
        }

        let user_state = run.user_state();
        run.checkpoint().save_in(folder, &user_state)?;
        monitor.record_checkpoint(loss);
        if verdict == Verdict::Usable {
            self.checkpoints.usable = Some(SavedCheckpoint { path: folder.path().to_owned(), steps });
        }
        self.checkpoints.saved_steps = Some(steps);
        self.saved_verdict = verdict;
        self.is_folder_in_use = verdict != Verdict::Exploded;
        Ok(())
    }

    /// Saves only the run's last state, and never in the place of a checkpoint.
    fn save_exploded(&mut self, run: &mut impl Resumable, loss: f32, reason: SaveReason) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let action = match reason {
            SaveReason::Periodic if self.last_verdict == Verdict::Exploded => return Ok(()),
            SaveReason::Periodic => "Nothing is saved until it recovers or the run ends".to_owned(),
            SaveReason::Last if self.is_folder_in_use => {
                let path = folder.path().join(EXPLODED_FOLDER);
                let user_state = run.user_state();
                run.checkpoint().save(&path, &user_state)?;
                format!("That state is saved apart, in {}", path.display())
            }
            SaveReason::Last => {
                let action = format!("That state is saved in {}", folder.path().display());
                self.replace_checkpoint(run, loss, Verdict::Exploded)?;
                action
            }
        };
        let steps = run.steps();
        let usable = self.checkpoints.describe_usable();
        self.log(format_args!("warning: the loss has exploded to {loss:.3e} after step {steps}. {action}. {usable}"));
        Ok(())
    }

    pub fn checkpoints(&self) -> &SavedCheckpoints {
        &self.checkpoints
    }

    fn log(&self, line: impl std::fmt::Display) {
        if self.mesh.rank() == 0 {
            log(line);
        }
    }
}

impl SavedCheckpoints {
    /// A sentence that says where to go on from.
    pub fn describe_usable(&self) -> String {
        match &self.usable {
            Some(SavedCheckpoint { path, steps }) => {
                format!("The last usable checkpoint, of step {steps}, is in {}", path.display())
            }
            None => "The run has no usable checkpoint".to_owned(),
        }
    }
}
