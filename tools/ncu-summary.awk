# Sums up the last training step in the CSV of ncu, which has one line for each metric of each launch.
BEGIN { FS = "\",\"" }

{ gsub(/^"|"\r?$/, "") }

$1 == "ID" {
    for (field = 1; field <= NF; field++) column[$field] = field
    next
}

("Metric Value" in column) && $1 ~ /^[0-9]+$/ {
    launch = $1 + 0
    kernel[launch] = $column["Kernel Name"]
    value = $column["Metric Value"]
    gsub(/,/, "", value)
    split($column["Metric Name"], name, ".")
    metric[launch, name[1]] = value + 0
    # Every step launches this kernel once, so its last two launches enclose the last step.
    if (kernel[launch] ~ /^next_step/ && launch != last) {
        first = last
        last = launch
    }
}

END {
    if (first == "") {
        print "ncu saw fewer than two steps"
        exit 1
    }
    printf "%-40s %10s %8s %8s %15s\n", "kernel", "us", "DRAM, %", "SM, %", "tensor cores, %"
    for (launch = first + 1; launch <= last; launch++) {
        microseconds = metric[launch, "gpu__time_duration"] / 1000
        total += microseconds
        printf "%-40.40s %10.1f %8.1f %8.1f %15.1f\n", kernel[launch], microseconds, metric[launch, "dram__throughput"],
            metric[launch, "sm__throughput"], metric[launch, "sm__pipe_tensor_cycles_active"]
    }
    printf "%d launches take %.3f ms\n", last - first, total / 1000
}
