// Package sim runs real clouds, links and edges in one process, in virtual time, against a model of
// the apiserver. A seed chooses the settings, the workload and the faults, and package promise judges the run.
//
// Each seed has a process of its own. Beehive and zstd keep channels in package variables, which only one
// testing/synctest bubble may ever use, and a panic or a hang then costs that seed alone.
//
// A bubble does not make scheduling repeatable, so a seed may fail in only some of its runs. A failure therefore
// prints the part of the history that matters, and keeps all of it with the programs' logs.
package sim
