# Prometheus rules for --metrics-listen and --metrics-file.
groups:
  - name: stepwatch
    rules:
      - alert: TrainingIsQuiet
        expr: stepwatch_quiet_seconds > 900 and stepwatch_up == 1
        annotations:
          summary: "Job {{ $labels.job_id }} has made no progress for {{ $value | humanizeDuration }}"
      - alert: TrainingKeepsRestarting
        expr: delta(stepwatch_attempt[1h]) >= 3
        annotations:
          summary: "Job {{ $labels.job_id }} was restarted three times or more within an hour"
      - alert: SupervisorIsGone
        expr: time() - stepwatch_updated_timestamp_seconds > 300 and stepwatch_up == 1
        annotations:
          summary: "The stepwatch of job {{ $labels.job_id }} was killed, or its node has gone"
