#!/bin/sh
#BSUB -J scripted
#BSUB -n 2
sleep 2m
