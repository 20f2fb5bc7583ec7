package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

// These tests hold the rules of style that the linters do not cover.

const (
	maxColumns = 120
	tabWidth   = 4
)

// sourceFiles lists the project's files that have one of the extensions. It leaves out test data and build output.
func sourceFiles(t *testing.T, extensions ...string) []string {
	t.Helper()
	var paths []string
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		isHidden := path != "." && strings.HasPrefix(entry.Name(), ".")
		if entry.IsDir() && (isHidden || slices.Contains([]string{"testdata", "build", "dist"}, entry.Name())) {
			return filepath.SkipDir
		}
		if slices.Contains(extensions, filepath.Ext(path)) {
			paths = append(paths, path)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	if len(paths) == 0 {
		t.Fatalf("no file ends in %v", extensions)
	}
	return paths
}

// inspectGoFiles calls visit for every node of every Go file.
func inspectGoFiles(t *testing.T, visit func(positions *token.FileSet, node ast.Node)) {
	t.Helper()
	positions := token.NewFileSet()
	for _, path := range sourceFiles(t, ".go") {
		file, err := parser.ParseFile(positions, path, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			visit(positions, node)
		}
	}
}

func TestNoLineIsTooLong(t *testing.T) {
	for _, path := range sourceFiles(t, ".go", ".c", ".h", ".cc", ".py", ".sh") {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		for index, line := range strings.Split(string(text), "\n") {
			columns := utf8.RuneCountInString(line) + strings.Count(line, "\t")*(tabWidth-1)
			if columns > maxColumns {
				t.Errorf("%s:%d has %d columns", path, index+1, columns)
			}
		}
	}
}

// A condition may declare variables for itself, as in "if err := f(); err != nil", but it may do nothing else.
func TestNoConditionHidesAnAssignment(t *testing.T) {
	inspectGoFiles(t, func(positions *token.FileSet, node ast.Node) {
		var before ast.Stmt
		switch statement := node.(type) {
		case *ast.IfStmt:
			before = statement.Init
		case *ast.SwitchStmt:
			before = statement.Init
		}
		assignment, isAssignment := before.(*ast.AssignStmt)
		isDeclaration := isAssignment && assignment.Tok == token.DEFINE
		if before != nil && !isDeclaration {
			t.Errorf("%s: put the statement on a line before the condition", positions.Position(before.Pos()))
		}
	})
}

func TestOneStatementToALine(t *testing.T) {
	inspectGoFiles(t, func(positions *token.FileSet, node ast.Node) {
		block, isBlock := node.(*ast.BlockStmt)
		if !isBlock {
			return
		}
		for index := 1; index < len(block.List); index++ {
			start := positions.Position(block.List[index].Pos())
			if start.Line == positions.Position(block.List[index-1].End()).Line {
				t.Errorf("%s: two statements share a line", start)
			}
		}
	})
}
