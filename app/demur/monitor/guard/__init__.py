"""The guard, which keeps a promise when the images change: it audits more, holds and resumes."""
